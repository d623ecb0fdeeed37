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
    modes = {
        "check_forward_ad": True,
        "check_batched_grad": True,
        "check_batched_forward_grad": True,
    }
    assert torch.autograd.gradcheck(getattr(ops, name), arguments, atol=1e-8, rtol=1e-6, **modes)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_second_derivatives(name, device):
    def cubed(*arguments):
        return getattr(ops, name)(*arguments) ** 3

    arguments = sample(name, device, torch.float64)
    modes = {"check_fwd_over_rev": True, "check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradgradcheck(cubed, arguments, **modes)
