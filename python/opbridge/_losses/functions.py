"""The losses as ``opbridge.ops`` shows them."""

import torch
from torch import Tensor

import opbridge
from opbridge._formulas.dependencies import hook
from opbridge._library import Library
from opbridge._losses import head  # noqa: F401  It registers its ops.


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """As ``F.cross_entropy``, but the classes are the last axis of ``logits``."""
    if reduction not in ("mean", "sum", "none"):
        raise RuntimeError(
            f"opbridge_ops::cross_entropy: 'reduction' is {reduction!r}. "
            "Give 'mean', 'sum' or 'none'."
        )
    loss: Tensor = (
        opbridge.ops.cross_entropy_rows(logits, target, ignore_index, label_smoothing)
        if reduction == "none"
        else opbridge.ops._cross_entropy(logits, target, ignore_index, reduction, label_smoothing)
    )
    return loss


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    scale: float = 1.0,
    softcap: float | None = None,
) -> Tensor:
    """The cross entropy of a linear layer's logits, which are never held whole.

    The logits are ``softcap * tanh(scale * F.linear(hidden, weight, bias) / softcap)``.
    """
    loss: Tensor = torch.ops.opbridge_ops.linear_cross_entropy.default(
        hidden, weight, target, bias, reduction, ignore_index, label_smoothing, scale, softcap
    )
    return loss


def linear_log_probs(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    scale: float = 1.0,
    softcap: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Each target's log-probability and each row's entropy, from ``linear_cross_entropy``'s logits.

    Both are differentiable, and both are 0 where the target is ignored.
    """
    log_prob, entropy = torch.ops.opbridge_ops.linear_log_probs.default(
        hidden, weight, target, bias, ignore_index, scale, softcap
    )
    return log_prob, entropy


def add_to(ops: Library) -> None:
    # No signature has a result whose rank depends on an argument, so a function picks the op.
    vars(ops)["_cross_entropy"] = ops.cross_entropy
    vars(cross_entropy)["_overload"] = ops.cross_entropy._overload
    for function in cross_entropy, linear_cross_entropy, linear_log_probs:
        hook("arguments").check_scalars(f"opbridge_ops::{function.__name__}")
        setattr(ops, function.__name__, function)
