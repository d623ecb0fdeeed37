"""Models that are bfloat16 already, and training under autocast."""

import copy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import opbridge
from support.backends import offloaded
from support.compiler import explained


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.up, self.down = nn.Linear(64, 128), nn.Linear(64, 99), nn.Linear(99, 64)

    def forward(self, x):
        query, key, value = self.mix(x).unflatten(2, (8, 16)).transpose(1, 2).split([4, 2, 2], 1)
        heads = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        x = x + heads.transpose(1, 2).flatten(2)
        x = x + self.down(F.gelu(self.up(x)))
        return x @ x.mT


def error(actual, expected):
    return float((actual.double() - expected).norm() / expected.norm())


def convolutions():
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 16, 3, groups=2),
        nn.SiLU(),
        nn.Conv2d(16, 5, 1),
    )


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize(("make", "shape"), [(Block, (2, 37, 64)), (convolutions, (2, 3, 11, 9))])
@torch.no_grad()
def test_a_bfloat16_model_is_no_less_accurate_than_in_eager(make, shape, freeze):
    model, x = make().bfloat16().eval(), torch.randn(shape).bfloat16()
    net = opbridge.compile(model, x, freeze=freeze)
    exact = copy.deepcopy(model).double()(x.double())
    assert net(x).dtype is torch.bfloat16
    assert error(net(x), exact) < 1.2 * error(model(x), exact)
    assert all(name.endswith(".bfloat16") for name in offloaded(net))
    assert offloaded(net) or not freeze


def test_training_under_autocast_is_as_accurate_as_eager_and_casts_no_weight():
    model, x = Block(), torch.randn(2, 37, 64, requires_grad=True)
    upstream = torch.randn(2, 37, 37)

    def gradients(run, autocast=True):
        with torch.autocast("cpu", torch.bfloat16, autocast):
            y = run(x)
        return y.detach(), *torch.autograd.grad(y, [x, *model.parameters()], upstream.to(y.dtype))

    with explained() as texts:
        compiled = gradients(torch.compile(model, backend="opbridge"))
    for ours, eager, exact in zip(compiled, gradients(model), gradients(model, False), strict=True):
        assert ours.dtype is eager.dtype
        assert error(ours, exact.double()) < 1.5 * error(eager, exact.double())
    if "amx_bf16" in Path("/proc/cpuinfo").read_text():
        pytest.skip("on this processor, the products are oneDNN's")
    assert "native.attention_backward.bfloat16" in texts[1]
    assert "call aten::" not in texts[0]
    assert "bfloat16[128, 64]" not in texts[0]


@pytest.mark.parametrize("groups", [1, 2])
@torch.no_grad()
def test_a_convolution_of_odd_channels_keeps_a_nan_to_its_own_outputs(groups):
    layer = nn.Conv2d(3 * groups, 6, 1, groups=groups).bfloat16()
    x = torch.randn(2, 3 * groups, 8, 8).bfloat16()
    x[1, 0, 4, 4] = torch.nan
    assert opbridge.compile(layer, x)(x).isnan().sum() == 6 // groups


@torch.no_grad()
def test_one_query_meets_a_nan_among_masked_keys_as_in_eager():
    query, key, value = (torch.randn(1, 2, rows, 16).bfloat16() for rows in (1, 300, 300))
    key[0, 1, 200, 0] = torch.nan
    inputs = query, key, value, (torch.arange(300) < 100)[None]
    net = opbridge.compile(lambda *x: F.scaled_dot_product_attention(*x), inputs)
    assert net(*inputs).isnan().all(3).flatten().tolist() == [False, True]
