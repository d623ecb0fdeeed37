"""PyTorch's own checks of an operator, for every bundled op."""

import pytest
import torch

from opbridge import ops

DIFFERENTIABLE = ["vadd", "swiglu", "rms_norm", "rope", "cross_entropy", "linear_cross_entropy"]
VARIANTS = ["geglu", "add_rms_norm", "cross_entropy_rows", "linear_log_probs"]


def sample(name, device, dtype):
    def fixed(*shape):
        return torch.randn(shape, device=device, dtype=dtype)

    def leaf(*shape):
        return fixed(*shape).requires_grad_()

    target = torch.tensor([[4, -100], [0, 2]], device=device)
    return {
        "vadd": (leaf(3, 1, 5), leaf(2, 5)),
        "swiglu": (leaf(3, 5), leaf(3, 5)),
        "rms_norm": (leaf(2, 3, 5), leaf(5), 1e-3),
        "rope": (leaf(2, 2, 3, 4), fixed(2, 3, 4), fixed(3, 4)),
        "cross_entropy": (leaf(2, 2, 5), target),
        "geglu": (leaf(3, 5), leaf(3, 5), "tanh"),
        "add_rms_norm": (leaf(3, 5), leaf(3, 5), leaf(5), 1e-3, 1.0),
        "cross_entropy_rows": (leaf(2, 2, 5), target, -100, 0.25),
        "linear_cross_entropy": (leaf(2, 2, 3), leaf(5, 3), target, leaf(5), "mean", -100, 0.25),
        "linear_log_probs": (leaf(2, 2, 3), leaf(5, 3), target, leaf(5), -100, 0.7, 2.0),
        "adamw_step_": (fixed(7), fixed(7), fixed(7), fixed(7).abs(), 3),
    }[name]


@pytest.mark.parametrize("name", [*DIFFERENTIABLE, *VARIANTS, "adamw_step_"])
def test_opcheck(name, device):
    op = getattr(torch.ops.opbridge_ops, name).default
    torch.library.opcheck(op, sample(name, device, torch.float32))


@pytest.mark.parametrize("name", [*DIFFERENTIABLE, *VARIANTS])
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
