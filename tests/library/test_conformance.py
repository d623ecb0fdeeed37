"""PyTorch's own checks of an operator, for every bundled op."""

import pytest
import torch

from opbridge import ops

DIFFERENTIABLE = ["vadd", "swiglu", "rms_norm", "rope", "cross_entropy"]


def sample(name, device, dtype):
    def fixed(*shape):
        return torch.randn(shape, device=device, dtype=dtype)

    def leaf(*shape):
        return fixed(*shape).requires_grad_()

    return {
        "vadd": (leaf(3, 1, 5), leaf(2, 5)),
        "swiglu": (leaf(3, 5), leaf(3, 5)),
        "rms_norm": (leaf(2, 3, 5), leaf(5), 1e-3),
        "rope": (leaf(2, 2, 3, 4), fixed(2, 3, 4), fixed(3, 4)),
        "cross_entropy": (leaf(2, 2, 5), torch.tensor([[4, -100], [0, 2]], device=device)),
        "adamw_step_": (fixed(7), fixed(7), fixed(7), fixed(7).abs(), 3),
    }[name]


@pytest.mark.parametrize("name", [*DIFFERENTIABLE, "adamw_step_"])
def test_opcheck(name, device):
    op = getattr(torch.ops.opbridge_ops, name).default
    torch.library.opcheck(op, sample(name, device, torch.float32))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradcheck(name, device):
    arguments = sample(name, device, torch.float64)
    assert torch.autograd.gradcheck(getattr(ops, name), arguments, atol=1e-8, rtol=1e-6)


@pytest.mark.parametrize("name", ["vadd", "rope"])
def test_second_derivatives(name, device):
    def cubed(*arguments):
        return getattr(ops, name)(*arguments) ** 3

    assert torch.autograd.gradgradcheck(cubed, sample(name, device, torch.float64))


@pytest.mark.parametrize("name", ["swiglu", "rms_norm", "cross_entropy"])
def test_an_undeclared_second_derivative_raises(name):
    arguments = sample(name, "cpu", torch.float64)
    result = getattr(ops, name)(*arguments).sum()
    (grad,) = torch.autograd.grad(result, arguments[0], create_graph=True)
    with pytest.raises(RuntimeError, match=f"{name}_backward"):
        grad.sum().backward()
