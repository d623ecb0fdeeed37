"""The native backend's attention for one token, and its gradients."""

import pytest
import torch
import torch.nn.functional as F

from support.backends import checked, needs_native, offloaded
from support.compiler import explained

pytestmark = needs_native


def variants(q, k, v, mask):
    heads = k.shape[1]
    hidden = (mask > -0.5) & (torch.arange(mask.shape[-1]) < 11)
    return [
        F.scaled_dot_product_attention(q, k, v, enable_gqa=True),
        F.scaled_dot_product_attention(q[:, :heads], k, v, is_causal=True, scale=0.3),
        F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True),
        F.scaled_dot_product_attention(q[:, :heads], k, v, hidden),
    ]


def inputs_of(queries, keys, width):
    q = torch.randn(6, 2, queries, width).transpose(0, 1)
    return q, *torch.randn(2, 2, 2, keys, width), torch.randn(2, 1, queries, keys)


@pytest.mark.parametrize(("keys", "width"), [(1, 8), (37, 20), (700, 64)])
def test_one_token(keys, width):
    net = checked(variants, *inputs_of(1, keys, width))
    assert offloaded(net) == ["native.attention"] * 4


def test_a_nan_behind_the_mask_does_what_it_does_in_eager():
    q, k, v, mask = inputs_of(1, 100, 16)
    k[0, 0, 70, 3], v[1, 1, 90, 5] = torch.nan, torch.inf
    # With `is_causal`, what eager mode reads of the later keys depends on its block size.
    checked(lambda *inputs: variants(*inputs)[2:], q, k, v, mask)


@pytest.mark.parametrize("sizes", [(1, 9, 8), (21, 37, 20), (150, 130, 64)])
def test_gradients(sizes):
    *leaves, mask = inputs_of(*sizes)
    leaves = [x.requires_grad_() for x in leaves]

    def gradients(function):
        results = function(*leaves, mask)
        return torch.autograd.grad(results, leaves, [y.detach().cos() for y in results])

    with explained() as texts:
        got = gradients(torch.compile(variants, backend="opbridge", dynamic=False))
    torch.testing.assert_close(got, gradients(variants), rtol=1e-4, atol=1e-4)
    assert "".join(texts).count("native.attention_backward") == 4


def test_one_query_weights_its_blocks_of_keys_rightly_beside_huge_scores():
    query, key = torch.zeros(4, 1, 1, 16), torch.zeros(4, 1, 300, 16)
    value = torch.randn(4, 1, 300, 16)
    fills = torch.tensor([torch.finfo().min, -1e9, -1e5, 1e9])
    mask = fills.view(4, 1, 1, 1).repeat(1, 1, 1, 300)
    mask[2, ..., :128] = -torch.inf
    checked(lambda *x: F.scaled_dot_product_attention(*x), query, key, value, mask)
