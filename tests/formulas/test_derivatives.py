"""PyTorch's own checks, for formulas of many kinds, and its transforms."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from support import allocated_bytes, python_calls
from support.formulas import UNARY, assert_same_derivatives, doubles, formula


def scatter(values, index, count):
    return values.new_zeros(count, values.shape[1]).index_add_(0, index, values.square())


def attention(q, k):
    return (q @ k.t() / q.shape[1] ** 0.5).softmax(-1) @ k


def cutoff(r, limit):
    return torch.where(r.abs() < limit, (r * torch.pi / limit).cos() + 1, 0)


def moments(x):
    return x.var(-1), x.logsumexp(-1), x.argmax(-1)


def affine(x, bias, scale):
    return (x if bias is None else x + bias).tanh() * (scale or 1.0)


INDEX = torch.tensor([2, 0, 2])
#: A signature, a function, and its arguments. A tuple stands for a tensor of that shape.
FORMULAS = {
    "wave": (
        "(x: T[..., D], a: T[D], k: float) -> (y: T[..., D]) @rowwise",
        lambda x, a, k: (x * a + k).sin(),
        [(2, 3), (3,), 0.3],
    ),
    "gate": (
        "(a: T[...], b: T[...]) -> (y: T[...]) @broadcast @rowwise",
        lambda a, b: F.gelu(a) * b,
        [(2, 1), (3,)],
    ),
    "norm": ("(x: T[N, D]) -> (y: T[N, D])", lambda x: F.layer_norm(x, x.shape[1:]), [(2, 3)]),
    "scatter": (
        "(values: T[E, D], index: int64[E], count: int) -> (y: T[count, D])",
        scatter,
        [(3, 2), INDEX, 4],
    ),
    "distances": (
        "(x: T[N, D], index: int64[N]) -> (y: T[N])",
        lambda x, index: ((x - x[index]).square().sum(1) + 1).sqrt(),
        [(3, 2), INDEX],
    ),
    "attention": ("(q: T[M, D], k: T[N, D]) -> (y: T[M, D])", attention, [(2, 3), (2, 3)]),
    "cutoff": ("(r: T[*], limit: float) -> (y: like r)", cutoff, [(4,), 1.1]),
    "moments": (
        "(x: T[..., D]) -> (spread: T[...], soft: T[...], top: int64[...])",
        moments,
        [(2, 3)],
    ),
    "affine": ("(x: T[N], bias: T[N]?, scale: float?) -> (y: T[N])", affine, [(3,), None, 2.0]),
    "padded": (
        "(x: T[N], pad: int[2]) -> (y: T[N + pad[0] + pad[1]])",
        lambda x, pad: F.pad(x.exp(), pad),
        [(3,), [1, 2]],
    ),
    "running": ("(x: T[N]) -> (y: T[N - 1])", lambda x: x.sigmoid().cumsum(0)[1:], [(4,)]),
    "energy": (
        "(x: T[N], y: T[N]) -> (loss: T[])",
        lambda x, y: F.softplus(x * y).mean(),
        [(3,), (3,)],
    ),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_pytorchs_checks(name, device):
    signature, function, given = FORMULAS[name]
    op = formula(name + signature, function)
    arguments = [
        doubles(*x, device=device)
        if isinstance(x, tuple)
        else x.to(device)
        if torch.is_tensor(x)
        else x
        for x in given
    ]
    assert_close(op(*arguments), function(*arguments))
    # Undefined gradients and tangents would ask for a trace of each subset.
    common = {"check_batched_grad": True, "check_undefined_grad": name == "moments"}
    assert torch.autograd.gradcheck(
        op, arguments, check_forward_ad=True, check_batched_forward_grad=True, **common
    )
    assert torch.autograd.gradgradcheck(op, arguments, check_fwd_over_rev=True, **common)
    torch.library.opcheck(op._overload, tuple(arguments))


def test_transforms_compose_and_are_compiled():
    def function(x, a):
        return (x * a).sin().cumsum(0)

    op, (x, a) = formula("(x: T[N], a: T[N]) -> (y: T[N])", function), torch.randn(2, 3).double()
    func = torch.func
    for transform in [
        lambda f: func.hessian(lambda x: f(x, a).square().sum())(x),
        lambda f: func.jacfwd(func.jacfwd(f, 1), 0)(x, a),
        lambda f: func.vmap(func.grad(lambda a, x: f(x, a).sum()), (None, 1))(a, x.outer(x)),
    ]:
        assert_close(transform(op), transform(function))
        assert "function" not in python_calls(lambda transform=transform: transform(op))


def test_vmap_of_a_formula_that_vmap_cannot_follow():
    def function(x):
        return torch.zeros(x.shape).add_(x) * 2

    x = torch.randn(3, 2)
    assert_close(torch.vmap(formula("(x: T[N]) -> (y: T[N])", function))(x), x * 2)


def test_only_the_wanted_gradients_are_computed():
    op = formula("f(x: T[N], s: T[]) -> (y: T[])", lambda x, s: (x * s).sin().sum())
    x, s = torch.randn(100_000, requires_grad=True), torch.tensor(2.0, requires_grad=True)
    torch.autograd.grad(op(x, s), s)
    assert allocated_bytes(lambda: torch.autograd.grad(op(x, s), s)) < x.nbytes / 4


def test_one_tensor_for_two_parameters_and_one_from_another():
    def function(a, b):
        return a * a * b.sin()

    op = formula("(a: T[N], b: T[N]) -> (y: T[N])", function)
    for use in (lambda f: lambda x: f(x, x)), (lambda f: lambda x: f(x, x.exp())):
        assert_same_derivatives(use(op), use(function), [doubles(3)], 2)
        with torch.utils.flop_counter.FlopCounterMode(display=False):  # PyTorch then runs it.
            assert_same_derivatives(use(op), use(function), [doubles(3)], 2)


def test_nograd_lists_and_complex_numbers():
    def function(xs, z, w):
        return (xs[0] * xs[1] * w * z).conj() * z

    op = formula("(xs: list T[*], z: C[N], w: nograd T[N]) -> (y: C[N])", function)
    a, b, w = doubles(2), doubles(2), doubles(2)
    z = torch.randn(2, dtype=torch.complex128, requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda a, b, z: op([a, b], z, w),
        (a, b, z),
        check_forward_ad=True,
        check_undefined_grad=False,
    )
    assert torch.autograd.grad(op([a, b], z, w).abs().sum(), w, allow_unused=True) == (None,)


class Straight(torch.autograd.Function):
    forward = staticmethod(lambda x: x.round())
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(torch.autograd.function.once_differentiable(lambda ctx, grad: grad))


def test_a_custom_function_keeps_its_backward_and_its_limits():
    op, x = formula(UNARY, lambda x: Straight.apply(x) * x), doubles(3)
    (grad,) = torch.autograd.grad(op(x).sum(), x, create_graph=True)
    assert_close(grad, x.round() + x)
    with pytest.raises(RuntimeError, match="once_differentiable"):
        grad.sum().backward()
    with pytest.raises(RuntimeError, match="forward mode cannot pass through a custom"):
        torch.func.jvp(op, (x,), (x,))


def test_forward_mode_stops_at_detach_and_refuses_no_grad():
    def hidden(x):
        with torch.no_grad():
            square = x * x
        return square * x

    x = torch.arange(3.0)
    assert_close(torch.func.jvp(formula(UNARY, lambda x: x.detach() * x), (x,), (x,))[1], x * x)
    with pytest.raises(RuntimeError, match="a no_grad block"):
        torch.func.jvp(formula(UNARY, hidden), (x,), (x,))


def test_a_derivative_that_an_inner_op_lacks_raises(calculus):
    op, x = formula(UNARY, lambda x: calculus.no_rule(x) + x), torch.ones(2, requires_grad=True)
    for differentiate in lambda: op(x).sum().backward(), lambda: torch.func.jvp(op, (x,), (x,)):
        with pytest.raises(RuntimeError, match="no_rule: a gradient is needed"):
            differentiate()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    op, x = formula(UNARY, lambda x: x.sin()), doubles(3)
    checkpoint(lambda x: op(op(x)), x, use_reentrant=reentrant).sum().backward()
    assert_close(x.grad, x.sin().cos() * x.cos())


def test_a_changed_input_is_noticed():
    x = doubles(3) * 1
    y = formula(UNARY, lambda x: x.sin())(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_the_gradient_of_an_op_that_writes_sees_the_old_value():
    def function(state, x):
        y = state.clone() * x
        state.add_(1)
        return y

    op, state, x = (
        formula("(state: mut nograd T[N], x: T[N]) -> (y: T[N])", function),
        torch.ones(2),
        torch.ones(2, requires_grad=True),
    )
    y = op(state, x).sum()
    assert [torch.autograd.grad(y, x, retain_graph=True)[0].tolist() for _ in range(2)] == [
        [1, 1]
    ] * 2
    assert state.tolist() == [2, 2]


def test_compiled_autograd(calculus):
    op, x, w = (
        formula("f(x: T[N], k: float) -> (y: T[N])", lambda x, k: (x * k).sin()),
        *torch.randn(2, 3),
    )
    calculus.half_wired.formula(torch.mul)
    for k in 2.0, 3.0:
        x, w = x.detach().requires_grad_(), w.detach().requires_grad_()
        loss = calculus.half_wired(op(x, k), w).sum()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
            loss.backward()
        assert_close((x.grad, w.grad), ((x * k).cos() * k * w, (x * k).sin()))
