"""The formulas of the bundled ops. Like the kernels, they compute 16-bit types in float32."""

import torch
import torch.nn.functional as F
from torch import Tensor

from opbridge._formulas.define import formula
from opbridge._formulas.op_formula import OpFormula
from opbridge._library import Library


def _wide(x: Tensor) -> Tensor:
    if not x.is_floating_point():
        raise RuntimeError(
            f"opbridge_ops: this op has no kernel for {x.dtype}. Cast it to a floating type."
        )
    return x.float() if x.itemsize < 4 else x


def vadd(a: Tensor, b: Tensor) -> Tensor:
    return a + b


def vadd_backward(grad_c: Tensor) -> tuple[Tensor, Tensor]:
    return grad_c, grad_c


def vadd_backward_backward(grad_grad_a: Tensor, grad_grad_b: Tensor) -> Tensor:
    return grad_grad_a + grad_grad_b


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    wide = _wide(gate)
    return (wide * wide.sigmoid() * _wide(up)).to(gate.dtype)


_GEGLU = "(gate: T[...], up: T[...], approximate: {none, tanh} = none) -> (y: T[...]) @rowwise"


def geglu(gate: Tensor, up: Tensor, approximate: str) -> Tensor:
    wide = _wide(gate)
    if approximate == "tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), which costs less and keeps its digits far below zero.
        slope = (8 / torch.pi) ** 0.5
        opened = wide * torch.sigmoid(wide * (slope + slope * 0.044715 * wide * wide))
    else:
        opened = F.gelu(wide)
    return (opened * _wide(up)).to(gate.dtype)


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    wide = _wide(x)
    normal = wide * torch.rsqrt((wide * wide).mean(-1, keepdim=True) + eps)
    return (normal * (_wide(weight).to(wide.dtype) + offset)).to(x.dtype)


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float
) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm(total, weight, eps, offset), total


def _half_turn(x: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return torch.cat([-x[..., half:], x[..., :half]], -1)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, unrotated: int, backwards: bool) -> Tensor:
    width = cos.shape[-1]
    wide = _wide(x[..., :width] if unrotated else x)
    cos, sin = _wide(cos).unsqueeze(-3), _wide(sin).unsqueeze(-3)
    turned = -_half_turn(wide * sin) if backwards else _half_turn(wide) * sin
    rotated = (wide * cos + turned).to(x.dtype)
    return torch.cat([rotated, x[..., width:]], -1) if unrotated else rotated


def rope(x: Tensor, cos: Tensor, sin: Tensor, unrotated: int) -> Tensor:
    return _rotate(x, cos, sin, unrotated, backwards=False)


def rope_backward(grad_y: Tensor, cos: Tensor, sin: Tensor, unrotated: int) -> Tensor:
    return _rotate(grad_y, cos, sin, unrotated, backwards=True)


def rope_backward_backward(grad_grad_x: Tensor, cos: Tensor, sin: Tensor, unrotated: int) -> Tensor:
    return rope(grad_grad_x, cos, sin, unrotated)


def picked_log_probs(every: Tensor, target: Tensor, ignore_index: int, smoothing: float) -> Tensor:
    """Each target's, with `smoothing` spread over all classes, or 0 where it is ignored."""
    if not 0 <= smoothing <= 1:
        raise RuntimeError(
            f"opbridge_ops: 'label_smoothing' is {smoothing}, but must be in [0, 1]."
        )
    counts = target != ignore_index
    # ONNX would count a negative class from the end. One past the end raises everywhere.
    classes = torch.where(counts, target.masked_fill(target < 0, 2**31 - 1), 0).unsqueeze(-1)
    picked = every.gather(-1, classes).squeeze(-1)
    if smoothing > 0:
        picked = picked * (1 - smoothing) + every.mean(-1) * smoothing
    return torch.where(counts, picked, 0)


def cross_entropy(
    logits: Tensor, target: Tensor, ignore_index: int, reduction: str, label_smoothing: float
) -> Tensor:
    total = cross_entropy_rows(_wide(logits), target, ignore_index, label_smoothing).sum()
    loss = total / (target != ignore_index).sum() if reduction == "mean" else total
    return loss.to(logits.dtype)


def cross_entropy_rows(
    logits: Tensor, target: Tensor, ignore_index: int, label_smoothing: float
) -> Tensor:
    every = _wide(logits).log_softmax(-1)
    return (0 - picked_log_probs(every, target, ignore_index, label_smoothing)).to(logits.dtype)


def adamw_step_(
    param: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, step: int, *settings: float
) -> None:
    lr, beta1, beta2, eps, weight_decay = settings
    if step < 1 or min(lr, eps, weight_decay, beta1, beta2) < 0 or max(beta1, beta2) >= 1:
        raise RuntimeError("opbridge_ops::adamw_step_: give settings that torch.optim.AdamW takes.")
    wide = _wide(grad)
    mean = _wide(exp_avg) * beta1 + wide * (1 - beta1)
    square = _wide(exp_avg_sq) * beta2 + wide * wide * (1 - beta2)
    spread = square.sqrt() / (1 - beta2**step) ** 0.5 + eps
    param.copy_(_wide(param) * (1 - lr * weight_decay) - mean / spread * (lr / (1 - beta1**step)))
    exp_avg.copy_(mean)
    exp_avg_sq.copy_(square)


def give_formulas(ops: Library) -> None:
    """Nothing is traced until a call needs it."""
    for name, op in vars(ops).items():
        if name in globals():
            OpFormula(op, globals()[name]).install(is_news=False)
    vars(ops)["geglu"] = formula(_GEGLU, namespace="opbridge_ops")(geglu)
