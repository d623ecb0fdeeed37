"""Outputs in an input's layout, and writes into slices."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

from support import allocated_bytes, compiled, leaf


def causal_conv1d(x, weight, bias=None, activation="none"):
    y = F.conv1d(F.pad(x, (weight.shape[1] - 1, 0)), weight[:, None], bias, groups=len(weight))
    return y.relu() if activation == "relu" else y


@pytest.mark.parametrize("activation", ["none", "relu"])
@pytest.mark.parametrize("has_bias", [False, True])
def test_causal_convolution(interfaces, has_bias, activation):
    leaves = [leaf(2, 7, 3), leaf(3, 4), *([leaf(3)] if has_bias else [])]
    arguments = leaves[0].transpose(1, 2), *leaves[1:]
    actual = interfaces.causal_conv1d(*arguments, activation=activation)
    expected = causal_conv1d(*arguments, activation=activation)
    assert_close(actual, expected)
    assert actual.stride() == arguments[0].stride()
    assert_close(*(torch.autograd.grad(y.square().sum(), leaves) for y in (actual, expected)))
    op = torch.ops.interfaces.causal_conv1d.default
    torch.library.opcheck(
        op, [x.detach().requires_grad_() for x in arguments], {"activation": activation}
    )


def test_a_strided_output_is_written_in_place(interfaces):
    x, weight = torch.randn(2, 70, 3).transpose(1, 2), torch.randn(3, 4)
    assert allocated_bytes(lambda: interfaces.causal_conv1d(x, weight)) == x.nbytes


def test_inductor_agrees_on_symbolic_strides(interfaces):
    fast = compiled(
        lambda x, w: interfaces.causal_conv1d(x.transpose(1, 2), w), "inductor", dynamic=True
    )
    for x in torch.randn(2, 7, 3), torch.randn(5, 9, 3):
        weight = torch.randn(3, 4)
        assert_close(fast(x, weight), causal_conv1d(x.transpose(1, 2), weight))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.data())
def test_any_layout_is_kept_as_empty_like_keeps_it(interfaces, data):
    shape = data.draw(st.lists(st.integers(1, 3), max_size=4))
    x = torch.randn(*shape, 2)[..., 0] if data.draw(st.booleans()) else torch.randn(shape)
    x = x.permute(data.draw(st.permutations(range(len(shape)))))
    y = interfaces.dropout(x, 0)
    assert torch.equal(y, x)
    for size, ours, theirs in zip(x.shape, y.stride(), torch.empty_like(x).stride(), strict=True):
        assert size == 1 or ours == theirs
    with FakeTensorMode() as mode:
        assert interfaces.dropout(mode.from_tensor(x)).stride() == y.stride()


def test_a_write_into_a_sliced_cache_copies_nothing(interfaces):
    cache, projection = torch.zeros(2, 4, 16, 2, 8), torch.randn(3, 3, 8)
    window, keys, positions = cache[1, 1:, :5, 0], projection[:, 1], torch.tensor([4, 0, 2])
    expected = cache.clone()
    expected[1, [1, 2, 3], positions, 0] = keys
    assert allocated_bytes(lambda: interfaces.append_(window, keys, positions)) == 0
    assert torch.equal(cache, expected)
