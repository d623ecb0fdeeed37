"""Random graphs give eager's values and gradients, whichever passes run."""

import functools

import pytest
import torch

from support import LOWER_CPU_LEVELS, run_python
from support.compiler import THOROUGH, arena, compile_traced, trace
from support.cuda_emulator import check_cuda_kernels, needs_nvrtc
from support.random_graphs import random_graph
from support.random_indexing import random_indexing

aten = torch.ops.aten

PASSES = [
    "dead_code",
    "fold_constants",
    "common_subexpressions",
    "group_heads",
    "keep_gaps",
    "fold_scales",
    "merge_siblings",
    "offload",
    "join_steps",
    "inline",
    "split_column_sums",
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


def with_values_alone(function):
    """Eight results, as `with_gradients` gives."""
    return lambda *inputs: function(*inputs) * 2


#: How to make a function of each kind, and what to wrap it in.
KINDS = {
    "arithmetic": (random_graph, with_gradients),
    "indexing": (functools.partial(random_indexing, writes=False), with_gradients),
    "writes": (functools.partial(random_indexing, writes=True), with_values_alone),
}
each_kind = pytest.mark.parametrize("kind", KINDS)


def together(seeds, kind, device="cpu"):
    """Several functions as one, since each graph costs a start of the compiler."""
    make, wrap = KINDS[kind]
    cases = [(wrap(function), inputs) for function, inputs in map(make, seeds)]

    def run(*inputs):
        return [y for at, (case, _) in enumerate(cases) for y in case(*inputs[5 * at : 5 * at + 5])]

    return run, [x.to(device) for _, own in cases for x in own]


def traced_for(kind, run, inputs, symbolic=False):
    if kind == "writes":
        run = torch.func.functionalize(run)
    return trace(run, *inputs, symbolic=symbolic)


def for_any_strides(traced: torch.fx.GraphModule) -> torch.fx.GraphModule:
    """A traced view may not fit the real tensor: PyTorch 2.11 traces `zero` as contiguous."""
    for node in traced.graph.nodes:
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
    traced.recompile()
    return traced


def assert_near(got, wanted, label):
    scale = max(1.0, wanted.double().abs().max().item()) if wanted.numel() else 1.0
    torch.testing.assert_close(
        got, wanted, rtol=1e-4, atol=2e-4 * scale, msg=lambda m: f"{label}: {m}"
    )


def check(seeds, kind="arithmetic", symbolic=False, device="cpu"):
    run, inputs = together(seeds, kind, device)
    copies = [x.clone() for x in inputs]
    net = compile_traced(traced_for(kind, run, inputs, symbolic))
    if kind == "writes":
        # About once in 100, torch.func.functionalize loses a write to a view.
        run = for_any_strides(traced_for(kind, run, inputs))
    for at, (got, wanted) in enumerate(zip(net(*inputs), run(*copies), strict=True)):
        assert_near(got, wanted, f"seed {seeds[at // 8]}, output {at % 8}")
    for at, (got, wanted) in enumerate(zip(inputs, copies, strict=True)):
        assert_near(got, wanted, f"seed {seeds[at // 5]}, input {at % 5}")
    return net


def check_cuda(seeds, kind):
    def compare(got, wanted, name):
        for one, other in zip(got, wanted, strict=True):
            assert_near(one, other, name)

    run, inputs = together(seeds, kind)
    return check_cuda_kernels(traced_for(kind, run, inputs), inputs, compare)


@each_kind
@pytest.mark.parametrize("start", range(0, 400 if THOROUGH else 15, 5))
def test_with_every_pass(start, kind, device):
    size, peak = arena(check(range(start, start + 5), kind, device=device))
    assert size <= 1.15 * peak


def test_a_sum_that_indexing_leaves_unread_is_not_computed():
    check([2383], "indexing")


@each_kind
@pytest.mark.parametrize("seed", range(1000, 1060 if THOROUGH else 1003))
def test_with_symbolic_sizes(seed, kind, device):
    check([seed], kind, symbolic=True, device=device)


@needs_nvrtc
@each_kind
@pytest.mark.parametrize("start", range(0, 100 if THOROUGH else 4, 4))
def test_their_cuda_compiles_and_matches_eager_on_the_cpu(start, kind):
    assert check_cuda(range(start, start + 4), kind)


@each_kind
@pytest.mark.parametrize("skipped", PASSES)
def test_with_a_pass_switched_off(skipped, kind, monkeypatch):
    monkeypatch.setenv("OPBRIDGE_SKIP_PASSES", skipped)
    check(range(30 if THOROUGH else 2), kind)


@needs_nvrtc
@pytest.mark.parametrize("kind", ["indexing", "writes"])
@pytest.mark.parametrize("skipped", [name for name in PASSES if name != "fuse"])
def test_their_cuda_with_a_pass_switched_off(skipped, kind, monkeypatch):
    monkeypatch.setenv("OPBRIDGE_SKIP_PASSES", skipped)
    assert check_cuda(range(10 if THOROUGH else 1), kind)


@pytest.mark.parametrize("level", LOWER_CPU_LEVELS)
def test_at_lower_cpu_levels(level, pytestconfig):
    code = f"""
        import runpy, sys
        sys.path.insert(0, sys.argv[1])
        tests = runpy.run_path(sys.argv[2])
        for kind in tests["KINDS"]:
            tests["check"](range(500, {520 if THOROUGH else 502}), kind)
    """
    run_python(code, pytestconfig.rootpath / "tests", __file__, OPBRIDGE_MAX_CPU_LEVEL=level)
