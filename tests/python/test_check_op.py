"""opbridge.testing.check_op passes sound kernels, and finds each kind of fault."""

import contextlib
import dataclasses
import math
import re
import unittest

import pytest
import torch

import opbridge
from library.checks import REFERENCES
from opbridge.testing import check_op
from support import ROOT, built_module, fresh_namespace
from support.formulas import formula


@pytest.fixture(scope="module")
def broken():
    return opbridge.load_source(
        ROOT / "tests/python/modules/broken.cpp", namespace="broken", flags=["-O1"]
    )


@pytest.fixture(scope="module")
def subtle():
    return opbridge.load_source(
        ROOT / "tests/python/modules/subtle.cpp", namespace="subtle", flags=["-O1"]
    )


def twice(x, *_):
    return 2 * x


@pytest.mark.parametrize(
    ("name", "fault", "smallest"),
    [
        ("wrong_in_one_dtype", "'y' differs from the reference", "float16[1]"),
        ("wrong_gradient", "the gradient of 'x' differs", "float32[1]"),
        ("ignore_strides", "'y' differs.*every other element", "float32[2]"),
        ("strided_gradient", "the gradient of 'x' differs.*every other element", "float32[2]"),
        ("assume_alignment", "'y' differs.*offset by one element", "float32[1]"),
        ("sum_from_first", "'y' differs", "float32[0]"),
        ("skip_tail", "left 1 elements of 'y' unwritten", "float32[5]"),
        ("overrun", "wrote outside 'y', at byte 4 from", "float32[1]"),
        ("underrun", "wrote outside 'y', at byte -4 from", "float32[1]"),
        ("overrun_in_gradient", "_backward: the kernel wrote outside 'grad_x'", "float32[1]"),
        ("mutate", "changed 'x', which the signature does not mark mut", "float32[1]"),
        ("running_sum", "marked @rowwise, but a row of 'y' depends on others", "float32[2]"),
    ],
)
def test_a_broken_kernel(broken, name, fault, smallest):
    references = {"sum_from_first": lambda x: 2 * x.sum(), "running_sum": lambda x: x.cumsum(0)}
    x = torch.randn(8)
    before = x.clone()
    with pytest.raises(
        AssertionError, match=f"(?s)^broken::{name}: .*{fault}.*{re.escape(smallest)}$"
    ):
        check_op(getattr(broken, name), references.get(name, twice), [(x,)])
    assert torch.equal(x, before)


def test_a_sound_kernel_from_unittest(broken):
    class Case(unittest.TestCase):
        def runTest(self):
            check_op(
                torch.ops.broken.twice, twice, [{"x": 9 * torch.randn(2, 3)}, torch.tensor(3.0)]
            )

    result = Case().run()
    assert result.wasSuccessful(), result.errors + result.failures


def test_opcheck_is_run(broken):
    with torch.library._scoped_library("broken", "FRAGMENT") as library:
        torch.library.register_fake(
            "broken::twice", lambda x: x.new_empty(5), lib=library, allow_override=True
        )
        with pytest.raises(AssertionError, match=r"opcheck.*test_faketensor"):
            check_op(broken.twice, twice, [torch.ones(2)])


def test_tolerances_can_be_given(broken):
    check_op(broken.wrong_in_one_dtype, twice, [torch.ones(2)], rtol=0.02)
    with pytest.raises(AssertionError):
        check_op(broken.wrong_in_one_dtype, twice, [torch.ones(2)], rtol=0, atol=0.01)


def test_atol_replaces_the_measured_bound(subtle):
    check_op(subtle.mul_float32, mul, [(WIDE, WIDE.sign(), 0, 0)], atol=1e-3)
    with pytest.raises(AssertionError, match="should be within 0 of"):
        check_op(subtle.sum, torch.sum, [torch.tensor([1e4, 1e-4, -1e4])], rtol=0, atol=0)


def mul(a, b, *_):
    return a * b


WIDE = torch.tensor([1e4, 3e-4, -1e4, 1])


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("factor", [0, 2])
def test_a_wrong_small_value_beside_a_large_one(subtle, dtype, factor):
    op, ones = getattr(subtle, f"mul_{dtype}"), torch.ones(4)
    with pytest.raises(AssertionError, match=r"(?s): 'y' differs.*a = tensor\(\[0.0003\]"):
        check_op(op, mul, [(WIDE, ones, factor, 1)])
    with pytest.raises(AssertionError, match=r"(?s)gradient of 'b' differs.*tensor\(\[0.0003\]"):
        check_op(op, mul, [(WIDE, ones, 1, factor)])


def test_a_jump_excuses_nothing(subtle):
    check_op(subtle.just_below, torch.floor, [torch.tensor([0.5, -2.5])])
    with pytest.raises(AssertionError, match=r"is 1\.0, but should be within \S+e-05 of 2\.0"):
        check_op(subtle.just_below, torch.floor, [torch.tensor([0.5, 2.0])])


def test_sound_kernels_whose_terms_cancel(subtle):
    xs = [scale * torch.randn(40) for scale in (1e-3, 1, 1e4)]
    balanced = [x - x.mean() for x in xs]
    check_op(subtle.sum, torch.sum, balanced)
    check_op(subtle.sum, lambda x: x.float().sum(), balanced)
    check_op(subtle.sum, lambda x: torch.tensor(x.numpy().sum()), balanced)
    check_op(subtle.squash, torch.tanh, [4 * torch.randn(200)])
    for op in subtle.mul_float32, subtle.mul_float16, subtle.mul_bfloat16:
        check_op(op, mul, [(torch.randn(50), torch.randn(1), 1, 1), (WIDE, WIDE.sign(), 1, 1)])


def adamw_step_(param, grad, exp_avg, exp_avg_sq, step):
    exp_avg.lerp_(grad, 0.1)
    exp_avg_sq.lerp_(grad.square(), 0.001)
    spread = (exp_avg_sq / (1 - 0.999**step)).sqrt() + 1e-8
    param.mul_(1 - 1e-5).sub_(1e-3 * exp_avg / (1 - 0.9**step) / spread)


SAMPLES = {
    "vadd": lambda scale: (scale * torch.randn(3, 1, 5), torch.randn(2, 5)),
    "rms_norm": lambda scale: (scale * torch.randn(2, 3, 5), torch.randn(5), 1e-3),
    "swiglu": lambda scale: (scale * torch.randn(2, 3, 5)).unbind(),
    "rope": lambda scale: (scale * torch.randn(2, 3, 4), *torch.randn(2, 3, 4)),
    "cross_entropy": lambda scale: (scale * torch.randn(3, 5), torch.tensor([4, -100, 0])),
    "adamw_step_": lambda scale: (*(scale * torch.randn(3, 9)), torch.rand(9), 3),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_the_bundled_ops_pass(name):
    samples = []
    for seed, scale in enumerate([1, 1e-2, 30]):
        torch.manual_seed(seed)
        samples.append(SAMPLES[name](scale))
    report = check_op(getattr(opbridge.ops, name), REFERENCES.get(name, adamw_step_), samples)
    assert len(report.derivatives) == {"vadd": 2, "rope": 2, "adamw_step_": 0}.get(name, 1)


def cube(x, _):
    return x**3


def test_second_derivatives(subtle):
    x = torch.randn(3)
    assert check_op(subtle.cube, cube, [(x, 0)]).derivatives == {1: ("x",), 2: ("x", "grad_y")}
    for fault, name in (1, "x"), (2, "grad_y"):
        with pytest.raises(AssertionError, match=f"derivative of order 2 for '{name}' differs"):
            check_op(subtle.cube, cube, [(x, fault)])


def test_third_derivatives(subtle):
    assert list(check_op(subtle.twice, twice, [(torch.randn(3), 2)]).derivatives) == [1, 2, 3]
    with pytest.raises(AssertionError, match="derivative of order 3 for 'grad_grad_x' differs"):
        check_op(subtle.twice, twice, [(torch.randn(3), 3)])


def test_a_second_derivative_that_is_declared_in_part(subtle):
    report = check_op(subtle.kept, torch.exp, [torch.randn(3)])
    assert report.derivatives == {1: ("x",), 2: ("grad_y",)}
    why = dict(report.skipped)["the derivative of order 2 for 'x'"]
    assert "kept_backward does not take grad_slope" in why


@contextlib.contextmanager
def python_backward(name, backward):
    """`backward` gets the incoming gradient and the output."""
    with torch.library._scoped_library(name.split("::")[0], "FRAGMENT") as library:
        torch.library.register_autograd(
            name,
            lambda ctx, grad: backward(grad, *ctx.saved_tensors),
            setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output),
            lib=library,
        )
        yield


def test_a_backward_from_python(subtle):
    x = torch.randn(3, requires_grad=True)
    with python_backward("subtle::bare", torch.mul):
        assert check_op(subtle.bare, torch.exp, [x]).derivatives == {1: ("x",)}
    for wrong in torch.div, lambda grad, y: None:
        with (
            python_backward("subtle::bare", wrong),
            pytest.raises(AssertionError, match="the gradient of 'x' differs"),
        ):
            check_op(subtle.bare, torch.exp, [x.detach()])


def test_a_second_backward_from_python(broken):
    with python_backward("broken::twice_backward", twice):
        assert 2 in check_op(broken.twice, twice, [torch.randn(3)]).derivatives
    with (
        python_backward("broken::twice_backward", lambda grad, _: grad),
        pytest.raises(AssertionError, match="derivative of order 2 for 'grad_y' differs"),
    ):
        check_op(broken.twice, twice, [torch.randn(3)])


def test_a_sample_that_requires_a_missing_gradient(subtle, interfaces):
    x = torch.rand(1, 2, requires_grad=True)
    with pytest.raises(AssertionError, match=r"^subtle::bare: 'x' requires grad.*bare_backward"):
        check_op(subtle.bare, torch.exp, [x])
    with pytest.raises(AssertionError, match="an output grad_b, or mark 'b' nograd"):
        check_op(calculus().half_wired, mul, [(x.detach(), x)])
    with pytest.raises(AssertionError, match=r"'xs\[1\]' requires grad.*mark 'xs' nograd"):
        check_op(interfaces.total, lambda xs, _: sum(xs).sum(), [([x.detach(), x], "sum")])
    with pytest.raises(AssertionError, match=r"'param' requires grad.*detach it"):
        check_op(opbridge.ops.adamw_step_, adamw_step_, [(x, *torch.rand(3, 1, 2), 1)])


def test_nograd_is_deliberate(subtle):
    report = check_op(subtle.mask, mul, [torch.randn(2, 3, requires_grad=True).unbind()])
    assert report.derivatives == {1: ("a",)}
    assert ("the gradient of 'b'", "it is marked nograd") in report.skipped


def fresh(path):
    """A formula stays with its op, so it must not go to one that other tests share."""
    return opbridge.load(built_module(path), namespace=fresh_namespace())


def calculus():
    return fresh("tests/bridge/modules/calculus.cpp")


def test_the_formula_is_the_default_reference():
    x, cube = torch.randn(3), fresh("tests/python/modules/subtle.cpp").cube
    with pytest.raises(TypeError, match=r"::cube has no formula.*check_op\(op, reference"):
        check_op(cube, [(x, 0)])
    cube.formula(lambda x, fault: x**3)
    assert list(check_op(cube, samples=[{"x": x, "fault": 0}]).derivatives) == [1, 2]
    with pytest.raises(AssertionError, match="order 2"):
        check_op(cube, [(x, 1)])
    with pytest.raises(AssertionError, match="'y' differs"):
        check_op(cube, twice, [(x, 0)])


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: x.softmax(1), (3, 4)),
        (lambda x: x.cumsum(0), (4,)),
        (lambda x: x / x.max(), (4,)),
    ],
)
def test_a_formula_that_is_rowwise_only_at_the_samples_rank(function, shape):
    op = formula("f(x: float32[..., D]) -> (y: float32[..., D]) @rowwise", function)
    with pytest.raises(AssertionError, match="@rowwise, but its formula's 'y' changes with the"):
        check_op(op, [torch.linspace(1, 2, 12)[: math.prod(shape)].view(shape)])


def test_a_formula_of_one_dtype_is_allowed_its_rounding():
    op = formula("f(x: float32[N, 3]) -> (y: float32[N, 3])", lambda x: x.softmax(-1))
    assert check_op(op, [torch.linspace(1, 2, 12).view(4, 3)]).derivatives == {1: ("x",)}


def test_a_formula_supplies_the_gradient_that_a_sample_requires():
    bare = fresh("tests/python/modules/subtle.cpp").bare
    bare.formula(torch.exp)
    assert check_op(bare, [torch.randn(3, requires_grad=True)]).derivatives == {1: ("x",)}


@pytest.mark.parametrize(
    ("fault", "message"),
    [(1, "outside a workspace of 12 bytes, at byte 12"), (-1, "at byte -4"), (2, "'y' differs")],
)
def test_workspaces_are_guarded(fault, message):
    source = """
        #include <opbridge/kernel.h>
        using namespace opbridge;
        void staged(Context context, In<float, 1> x, int64_t fault, Out<float, 1> y) {
          float* stage = context.workspace<float>(3);
          if (fault == 1 || fault == -1) stage[fault == 1 ? 3 : -1] = 0;
          if (fault != 2) stage[0] = 0;
          for (int64_t i = 0; i < x.numel(); ++i) y[i] = 2 * x[i] + 0 * stage[0];
        }
        OPBRIDGE_EXPORT(staged, "(x: float32[...], fault: int) -> (y: float32[...])");
    """
    staged = opbridge.load_inline(source, namespace="staging").staged
    check_op(staged, lambda x, _: 2 * x, [(torch.randn(3), 0)])
    with pytest.raises(AssertionError, match=message):
        check_op(staged, lambda x, _: 2 * x, [(torch.randn(3), fault)])


def test_the_report(broken):
    def picky(x):
        if not x.numel():
            raise ValueError("it is empty")
        return 2 * x

    report = check_op(broken.twice, picky, [torch.randn(3)])
    assert str(report).splitlines() == [
        "broken::twice passed 18 cases",
        "  devices        cpu",
        "  dtypes         float16, float32, int8",
        "  derivatives    order 1 for x",
        "  memory guards  tensors and workspaces of kernels",
        "  rowwise        checked",
        "  opcheck        cpu",
        "  skipped        derivatives of order 2: there is no broken::twice_backward_backward",
        "  skipped        sample 0 with axis -1 of ... = 0: the reference raised ValueError: it is "
        "empty",
    ]
    with pytest.raises(dataclasses.FrozenInstanceError):
        report.cases = 0


def test_the_report_admits_what_was_not_checked(subtle, monkeypatch):
    report = check_op(subtle.bare, torch.exp, [torch.randn(3)])
    assert (report.derivatives, report.rowwise) == ({}, False)
    assert report.skipped == (("the gradient of 'x'", "no backward declares it"),)
    has_cuda = '"cuda"' in torch.ops.opbridge._describe(opbridge.ops.swiglu._overload.name())
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    report = check_op(opbridge.ops.swiglu, REFERENCES["swiglu"], [torch.randn(2).unbind()])
    assert "@rowwise" in dict(report.skipped)
    assert (("cuda", "there is no GPU") in report.skipped) == has_cuda


def test_lists_dynamic_outputs_and_writes_in_place(interfaces):
    def append_(cache, keys, positions):
        cache[torch.arange(len(cache)), positions] = keys

    check_op(
        interfaces.append_,
        append_,
        [(torch.randn(2, 3, 4), torch.randn(2, 4), torch.tensor([2, 0]))],
    )
    check_op(interfaces.positives, lambda x: x[x > 0], [torch.randn(6)])
    check_op(
        interfaces.total,
        lambda xs, _: sum(x.sum() for x in xs),
        [([torch.randn(2, 3), torch.randn(4)], "sum")],
    )


def test_mistakes_of_the_caller(broken):
    with pytest.raises(TypeError, match="is not an op"):
        check_op(twice, twice, [torch.ones(1)])
    with pytest.raises(RuntimeError, match="aten::relu: no module that opbridge loaded"):
        check_op(torch.ops.aten.relu, twice, [torch.ones(1)])
    with pytest.raises(ValueError, match="no samples"):
        check_op(broken.twice, twice, [])
    with pytest.raises(TypeError, match="does not fit"):
        check_op(broken.twice, twice, [(torch.ones(1), 2)])
    with pytest.raises(ZeroDivisionError):
        check_op(broken.twice, lambda x: 1 / 0, [torch.ones(1)])
    with pytest.raises(TypeError, match="the reference is not callable"):
        check_op(broken.twice, [torch.ones(1)], twice)
