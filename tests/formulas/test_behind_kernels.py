"""A formula supplies what a module lacks, and never stands in for what it has."""

import weakref

import pytest
import torch
from torch.testing import assert_close

import opbridge
from support import built_module, compiled, fresh_namespace, python_calls
from support.formulas import assert_same_derivatives, derivatives, doubles


def test_it_supplies_dtypes_and_returns_the_function(calculus):
    x = torch.ones(2)
    with pytest.raises(RuntimeError, match="no CPU kernel"):
        calculus.square(x.half())

    @calculus.square.formula
    def wrong_on_purpose(x):
        return x * 5

    assert wrong_on_purpose(1) == 5
    for call in calculus.square, compiled(calculus.square), torch.vmap(calculus.square):
        assert call(x).tolist() == [1, 1]
        assert call(x.half()).tolist() == [5, 5]


def test_each_declared_order_wins(calculus):
    """The kernels compute x^3 and two derivatives. Only the third comes from this x^4."""
    calculus.cube.formula(lambda x: x**4)
    x = doubles(3)
    found = [calculus.cube(x)]
    for _ in range(3):
        found += torch.autograd.grad(found[-1].sum(), x, create_graph=True)
    assert_close(found, [x**3, 3 * x**2, 6 * x, 24 * x])

    def slope(x):
        return torch.func.grad(lambda x: calculus.cube(x).sum())(x)

    for call in slope, torch.vmap(slope), compiled(slope):
        assert_close(call(x), 3 * x**2)


def test_a_first_derivative_traces_nothing(calculus):
    calculus.square.formula(lambda x: 1 / 0)
    x = doubles(3)
    assert_close(torch.func.grad(lambda x: calculus.square(x).sum())(x), 2 * x)


CASES = {
    "square": (lambda x: x * x, [(3,)]),
    "mul": (lambda a, b: a * b, [(2, 1), (3,)]),
    "kept": (lambda x: x * x, [(3,)]),
    "affine": (lambda x, bias, scale=2.0: x * scale + bias, [(2, 3), (3,)]),
    "square_and_slope": (lambda x: (2 * x, x * x), [(3,)]),
}


@pytest.mark.parametrize("name", CASES)
def test_it_supplies_higher_derivatives(calculus, name):
    (function, shapes), op = CASES[name], getattr(calculus, name)
    op.formula(function)
    inputs = [doubles(*shape) for shape in shapes]

    def bent(f):
        return lambda *inputs: sum(y.sin() for y in torch.utils._pytree.tree_leaves(f(*inputs)))

    assert_same_derivatives(bent(op), bent(function), inputs, 3)
    assert_close(
        *(
            torch.func.hessian(lambda *inputs, f=f: bent(f)(*inputs).sum())(*inputs)
            for f in (op, function)
        )
    )


@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_it_supplies_missing_gradients(calculus, wrap):
    calculus.half_wired.formula(torch.mul)
    calculus.no_rule.formula(torch.square)
    calculus.mul.formula(torch.mul)
    calculus.kept.formula(torch.square)
    a, b = (torch.randn(3, requires_grad=True) for _ in range(2))

    def ours(a, b):  # mul has no backward for bfloat16, and kept no kernel at all.
        narrow = calculus.mul(calculus.kept(a.bfloat16()), b.bfloat16())
        return calculus.half_wired(calculus.no_rule(a), b) + narrow

    grads = torch.autograd.grad(wrap(ours)(a, b).sum(), (a, b))
    assert_close(grads, (4 * a * b, 2 * a * a), rtol=0.02, atol=0.02)


def test_the_bundled_ops_keep_no_more_than_before():
    x, angles = torch.randn(1, 2, 4, requires_grad=True), torch.ones(2, 4)
    for call in lambda y: opbridge.ops.vadd(y, y), lambda y: opbridge.ops.rope(y, angles, angles):
        y = x * 2
        storage, result = weakref.ref(y.untyped_storage()), call(y)
        del y
        assert storage() is None
        assert python_calls(lambda result=result: result.grad_fn(result.detach())) == []


def test_the_bundled_adamw_formula_is_its_kernel():
    opbridge.testing.check_op(opbridge.ops.adamw_step_, [(*torch.rand(4, 5), 3)])


def test_a_kernel_replaces_a_formula_with_no_caller_changed():
    namespace, module = fresh_namespace(), built_module("tests/bridge/modules/calculus.cpp")
    define = opbridge.formula("square(x: T[...]) -> (y: T[...]) @rowwise", namespace=namespace)
    square = define(lambda x: x * 5)
    outer = opbridge.formula("f(x: T[N]) -> (y: T[N])", namespace=namespace)(
        lambda x: square(x) + 1
    )
    callers = (
        outer,
        compiled(lambda x: square(x) + 1),
        opbridge.compile(lambda x: square(x) + 1, torch.ones(2)),
    )
    x = torch.full((2,), 3.0)
    assert [call(x)[0] for call in callers] == [16] * 3
    assert opbridge.load(module, namespace=namespace).square is square
    assert [call(x)[0] for call in callers] == [10] * 3
    assert square(x.half())[0] == 15
    define(lambda x: x * x)
    assert derivatives(square, [x.requires_grad_()], 2)[2][0].abs().sum() > 0
    with pytest.raises(RuntimeError, match="its module has another signature"):
        opbridge.formula("square(x: T[N]) -> (y: T[N])", namespace=namespace)(lambda x: x)
