"""The places where a value that is nearly right takes another branch than eager's does."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from support.compiler import compile_traced, trace


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_logarithms_are_exact_at_powers(dtype, device):
    twos, tens = torch.arange(-149.0, 128).double(), torch.arange(-37.0, 39).double()
    inputs = [x.to(device, dtype) for x in (2**twos, 10**tens)]
    got = compile_traced(trace(lambda a, b: (a.log2(), b.log10()), *inputs))(*inputs)
    if device == "cuda":  # CUDA's log10, which is eager's there, gives 9.000001 for 1e9.
        tens = inputs[1].log10().cpu().double()
    assert_close([x.cpu().double() for x in got], [twos, tens], rtol=0, atol=0)


BESIDE_A_NUMBER = [
    torch.add,
    torch.sub,
    torch.mul,
    torch.div,
    torch.gt,
    torch.eq,
    lambda x, c: c - x,
    lambda x, c: torch.mul(c, x),
    lambda x, c: torch.where(x > 0, x, c),
]
WITH_A_SETTING = [
    F.leaky_relu,
    torch.clamp_min,
    lambda x, c: F.threshold(x, c, 9),
    lambda x, c: torch.ops.aten.threshold_backward(x, x, c),
    lambda x, c: torch.ops.aten.hardtanh_backward(x, x, -c, c),
]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_lone_number_beside_16_bits_rounds_as_in_eager(dtype):
    x = torch.arange(-(2**15), 2**15).short().view(dtype)

    def run(x, lone):
        results = [op(x, c) for op in BESIDE_A_NUMBER for c in (0.1, lone)]
        return results + [op(x, c) for op in WITH_A_SETTING for c in (0.1, 0.7)]

    inputs = x[x.isfinite()], torch.tensor(0.7)
    got = compile_traced(trace(run, *inputs))(*inputs)
    assert_close(list(got), run(*inputs), rtol=0, atol=0)


def test_reductions_over_nothing(through):
    def function(x):
        return x.sum(0), x.mean(0), x.prod(0), x.var(0), x.logsumexp(0), x.any(0), x.t() @ x

    x = torch.ones(0, 3)
    assert_close(through(function, x)(x), function(x), equal_nan=True)


def test_integers_stay_integers_beside_a_float_setting(through):
    x = torch.tensor([2**40 + 1])
    assert through(lambda x: x.addcmul(x, x // x, value=2.0), x)(x).item() == 3 * (2**40 + 1)


NORMS = {
    "batch": lambda: nn.BatchNorm1d(4),
    "batch in eval mode": lambda: nn.BatchNorm1d(4).eval(),
    "group": lambda: nn.GroupNorm(2, 4),
    "instance": lambda: nn.InstanceNorm1d(4, affine=True, track_running_stats=True),
    "layer": lambda: nn.LayerNorm(9),
}


def assert_trains_alike(model, *inputs, autocast=False, tolerance):
    torch.compiler.reset()
    models, results = [model, copy.deepcopy(model)], []
    for own, run in zip(models, [torch.compile(model, backend="opbridge"), models[1]], strict=True):
        with torch.autocast("cpu", enabled=autocast):
            y = run(*inputs)
        y.backward(torch.arange(y.numel()).cos().view(y.shape).to(y.dtype))
        results.append([y, *own.buffers(), *(x.grad for x in own.parameters())])
    assert_close(*results, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("autocast", [False, True], ids=["bfloat16", "autocast"])
def test_norms_train_in_16_bits(autocast):
    class Norms(nn.Module):
        def __init__(self):
            super().__init__()
            self.norms = nn.ModuleList(make() for make in NORMS.values())
            self.shifts = nn.Parameter(torch.randn(len(NORMS), 4, 9))

        def forward(self, x):
            pairs = zip(self.norms, self.shifts, strict=True)
            return torch.stack([norm((x + shift).bfloat16()) for norm, shift in pairs])

    dtype = torch.float32 if autocast else torch.bfloat16
    x = torch.randn(3, 4, 9, dtype=dtype)
    assert_trains_alike(Norms().to(dtype), x, autocast=autocast, tolerance=0.05)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_an_embedding_bag_trains(mode):
    inputs = torch.tensor([1, 2, 4, 4, 3]), torch.tensor([0, 2])
    assert_trains_alike(nn.EmbeddingBag(5, 3, mode=mode), *inputs, tolerance=1e-6)
