"""Random graphs give eager's values and gradients, whichever passes run."""

import pytest
import torch

from support import run_python
from support.compiler import THOROUGH, arena, compile_traced, trace
from support.cuda_emulator import check_cuda_kernels, needs_nvrtc
from support.random_graphs import random_graph

PASSES = [
    "dead_code",
    "fold_constants",
    "common_subexpressions",
    "partition",
    "fuse",
    "plan_memory",
]


def with_gradients(function):
    def run(*inputs):
        floats = [x.detach().requires_grad_() for x in inputs[:-1]]
        outputs = function(*floats, inputs[-1])
        loss = sum((y * y.detach().cos()).sum() for y in outputs)
        gradients = torch.autograd.grad(loss, floats, allow_unused=True, materialize_grads=True)
        return [y.detach() for y in outputs] + list(gradients)

    return run


def together(seeds, device="cpu"):
    """Several functions as one, since each graph costs a start of the compiler."""
    cases = [(with_gradients(function), inputs) for function, inputs in map(random_graph, seeds)]

    def run(*inputs):
        return [y for at, (case, _) in enumerate(cases) for y in case(*inputs[5 * at : 5 * at + 5])]

    return run, [x.to(device) for _, own in cases for x in own]


def assert_near(got, wanted, label):
    scale = max(1.0, wanted.double().abs().max().item()) if wanted.numel() else 1.0
    torch.testing.assert_close(
        got, wanted, rtol=1e-4, atol=2e-4 * scale, msg=lambda m: f"{label}: {m}"
    )


def check(seeds, symbolic=False, device="cpu"):
    run, inputs = together(seeds, device)
    net = compile_traced(trace(run, *inputs, symbolic=symbolic))
    for at, (got, wanted) in enumerate(zip(net(*inputs), run(*inputs), strict=True)):
        assert_near(got, wanted, f"seed {seeds[at // 8]}, output {at % 8}")
    return net


@pytest.mark.parametrize("start", range(0, 400 if THOROUGH else 20, 5))
def test_with_every_pass(start, device):
    size, peak = arena(check(range(start, start + 5), device=device))
    assert size <= 1.15 * peak


@pytest.mark.parametrize("seed", range(1000, 1060 if THOROUGH else 1003))
def test_with_symbolic_sizes(seed, device):
    check([seed], symbolic=True, device=device)


@needs_nvrtc
@pytest.mark.parametrize("start", range(0, 100 if THOROUGH else 4, 4))
def test_their_cuda_compiles_and_matches_eager_on_the_cpu(start):
    def compare(got, wanted, name):
        for one, other in zip(got, wanted, strict=True):
            assert_near(one, other, name)

    run, inputs = together(range(start, start + 4))
    assert check_cuda_kernels(trace(run, *inputs), inputs, compare)


@pytest.mark.parametrize("skipped", PASSES)
def test_with_a_pass_switched_off(skipped, monkeypatch):
    monkeypatch.setenv("OPBRIDGE_SKIP_PASSES", skipped)
    check(range(30 if THOROUGH else 2))


@pytest.mark.parametrize("level", [1, 3])
def test_at_lower_cpu_levels(level, pytestconfig):
    code = f"""
        import runpy, sys
        sys.path.insert(0, sys.argv[1])
        runpy.run_path(sys.argv[2])["check"](range(500, {520 if THOROUGH else 503}))
    """
    run_python(code, pytestconfig.rootpath / "tests", __file__, OPBRIDGE_MAX_CPU_LEVEL=level)
