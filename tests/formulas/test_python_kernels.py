"""Kernels that are Python functions."""

import pytest
import torch
from torch.testing import assert_close

import opbridge
from support import compiled, fresh_namespace, run_python
from support.formulas import assert_same_derivatives, doubles

FORWARD = "scale(x: T[..., D], w: T[D], k: float = 2) -> (y: T[..., D]) @rowwise"
BACKWARD = "scale_backward(grad_y: T[..., D], w: T[D], k: float) -> (grad_x: T[..., D]) @rowwise"


def scale(x, w, k, y):
    assert x.dim() == 2
    assert x.is_contiguous()
    assert not x.requires_grad
    torch.mul(x, w * k, out=y)


def define(namespace=None, device="cpu"):
    namespace = namespace or fresh_namespace()
    op = opbridge.kernel(FORWARD, namespace=namespace, device=device)(scale)
    opbridge.kernel(BACKWARD, namespace=namespace, device=device)(
        lambda grad_y, w, k, grad_x: scale(grad_y, w, k, grad_x)
    )
    return op


def test_it_is_a_complete_op(device):
    op, w = define(device=device), torch.randn(3, device=device)
    x = torch.randn(3, 4, 2, device=device).permute(2, 1, 0).requires_grad_()
    for call in op, torch.vmap(op, (0, None)), compiled(op), compiled(op, "opbridge"):
        y = call(x, w)
        assert_close(y, x * w * 2)
        assert_close(torch.autograd.grad(y.sum(), x)[0], (w * 2).expand_as(x))
    assert_close(op(x[0, 0], w), x[0, 0] * w * 2)
    with torch.autocast(device):
        assert op(x.bfloat16(), w).dtype is torch.float32
    with pytest.raises(RuntimeError, match="'w' has shape"):
        op(x, w[:2])
    torch.library.opcheck(op._overload, (x.detach(), w))


def test_a_formula_completes_it_and_is_its_reference():
    op = define()
    op.formula(lambda x, w, k: x * w * k)
    assert_same_derivatives(
        lambda x, w: op(x, w).sin(), lambda x, w: (x * w * 2).sin(), [doubles(2, 3), doubles(3)], 2
    )
    opbridge.testing.check_op(op, [(torch.randn(2, 3), torch.randn(3))])


def test_another_device_joins_the_op():
    namespace = fresh_namespace()
    op = opbridge.kernel(FORWARD, namespace=namespace, device="cuda")(scale)
    with pytest.raises(RuntimeError, match="no CPU kernel"):
        op(torch.ones(2), torch.ones(2))
    assert define(namespace) is op
    assert op(torch.ones(2), torch.ones(2)).tolist() == [2, 2]


def test_every_kind_of_parameter():
    @opbridge.kernel(
        "(total: mut T[N], xs: list T[*], bias: T[N]?, mode: {add, sub}, window: int[2] = 1)"
        " -> (count: zeros int64[])",
        namespace=fresh_namespace(),
    )
    def gather_(total, xs, bias, mode, window, count):
        total += sum(xs) * (1 if mode == "add" else -1) * window[1] + (0 if bias is None else bias)
        count += len(xs)

    total = torch.zeros(4)
    assert gather_(total[::2], [torch.ones(2), torch.ones(1, 2)], None, "sub", (0, 3)) == 2
    assert total.tolist() == [-6, 0, -6, 0]


def test_mistakes_are_named():
    def rebinds(x, y):
        y = x * 2  # noqa: F841

    for function, error, message in [
        (rebinds, RuntimeError, r"did not write 'y'. `y = ...` only names"),
        (lambda x, y: x * 2, RuntimeError, "returns a new tensor"),
        (lambda x, y: torch.neg(x[1:], out=y.resize_(0)), RuntimeError, "resized or replaced 'y'"),
        (lambda x, y: 1 / 0, ZeroDivisionError, "division"),
    ]:
        op = opbridge.kernel("f(x: T[N]) -> (y: T[N])", namespace=fresh_namespace())(function)
        with pytest.raises(error, match=message):
            op(torch.ones(2))
    with pytest.raises(TypeError, match=r"takes \(x\), but gets \(x, y\)"):
        opbridge.kernel("f(x: T[N]) -> (y: T[N])", namespace=fresh_namespace())(lambda x: x)


def test_each_dtype_is_watched_and_any_value_is_allowed():
    @opbridge.kernel("(x: T[N]) -> (y: T[N])", namespace=fresh_namespace())
    def copy(x, y):
        if x.dtype is not torch.int16:
            y.copy_(x)

    assert copy(torch.tensor([0xA7], dtype=torch.uint8)) == 0xA7
    with pytest.raises(RuntimeError, match="did not write 'y'"):
        copy(torch.ones(1, dtype=torch.int16))


def test_check_op_guards_its_memory():
    op = opbridge.kernel("f(x: T[N]) -> (y: T[N])", namespace=fresh_namespace())(
        lambda x, y: y.copy_(x.mul_(2))
    )
    with pytest.raises(AssertionError, match="changed 'x'"):
        opbridge.testing.check_op(op, lambda x: x * 2, [torch.randn(3)])


def test_redefining_reaches_compiled_callers_and_saving_refuses(tmp_path):
    kernel, x = (
        opbridge.kernel("f(x: T[N]) -> (y: T[N])", namespace=fresh_namespace()),
        torch.ones(2),
    )
    op = kernel(lambda x, y: y.copy_(x * 2))
    callers = compiled(lambda x: op(x) + 1), opbridge.compile(lambda x: op(x) + 1, x)
    assert [call(x)[0] for call in callers] == [3, 3]
    kernel(lambda x, y: y.copy_(x * 3))
    assert [call(x)[0] for call in callers] == [4, 4]
    with pytest.raises(RuntimeError, match=r"cannot be saved.*::f is a Python function"):
        callers[1].save(tmp_path / "net.opb")


def test_numba():
    numba = pytest.importorskip("numba")

    @numba.njit
    def running(x, y):
        for row in range(x.shape[0]):
            total = 0.0
            for at in range(x.shape[1]):
                total += x[row, at]
                y[row, at] = total

    @opbridge.kernel("(x: T[..., D]) -> (y: T[..., D]) @rowwise", namespace=fresh_namespace())
    def cumsum(x, y):
        running(x.numpy(), y.numpy())

    cumsum.formula(lambda x: x.cumsum(-1))
    opbridge.testing.check_op(cumsum, [torch.randn(2, 3, 4, requires_grad=True)])


TRITON = """
import sys, opbridge, torch, triton
import triton.language as tl

@triton.jit
def rows(x, y, width, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    values = tl.load(x + tl.program_id(0) * width + at, at < width, -float("inf"))
    values = tl.exp(values - tl.max(values, 0))
    tl.store(y + tl.program_id(0) * width + at, values / tl.sum(values, 0), at < width)

device = sys.argv[1]

@opbridge.kernel("(x: T[..., D]) -> (y: T[..., D]) @rowwise", namespace="mine", device=device)
def softmax(x, y):
    return rows[(len(x),)](x, y, x.shape[1], triton.next_power_of_2(x.shape[1]))

softmax.formula(lambda x: x.softmax(-1))
x = torch.randn(5, 3, 2, device=device).transpose(0, 2)
torch.testing.assert_close(softmax(x), x.softmax(-1))
jacrev = torch.func.jacrev
torch.testing.assert_close(jacrev(softmax)(x[0]), jacrev(torch.softmax)(x[0], -1))
"""


def test_triton(device, tmp_path):
    pytest.importorskip("triton")
    (tmp_path / "rows.py").write_text(TRITON)
    run_python("import rows", device, cwd=tmp_path, TRITON_INTERPRET=int(device == "cpu"))
