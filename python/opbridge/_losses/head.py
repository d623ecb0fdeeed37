"""``linear_cross_entropy`` and ``linear_log_probs``, as composite ops.

Dynamo and export see each as one op. Its kernel runs above autograd, so it can ask which gradients
are needed, and compute no others.
"""

import math

import torch
from torch import Tensor
from torch.autograd import forward_ad

from opbridge._formulas import for_onnx
from opbridge._losses.gradients import Rows, total_loss
from opbridge._losses.plain import plain_rows
from opbridge._losses.products import cpu_multiplies
from opbridge._losses.sweep import Head, Settings

_FLOATS = torch.float32, torch.float64, torch.bfloat16, torch.float16


def _cross_entropy(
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
    op = "opbridge_ops::linear_cross_entropy"
    if reduction not in ("mean", "sum", "none"):
        raise RuntimeError(f"{op}: 'reduction' is {reduction!r}. Give 'mean', 'sum' or 'none'.")
    numbers = ignore_index, label_smoothing, scale, softcap
    head, flat, settings = _prepare(op, Head(hidden, weight, bias), target, *numbers)
    if reduction == "none":
        return (0 - _rows(head, flat, settings)[0]).view(target.shape)
    if _can_sweep(head, flat):
        total = total_loss(head, flat, settings)
    else:
        total = 0 - plain_rows(head, flat, settings)[0].sum()
    return total if reduction == "sum" else total / (flat != ignore_index).sum()


def _log_probs(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    scale: float = 1.0,
    softcap: float | None = None,
) -> tuple[Tensor, Tensor]:
    op, head = "opbridge_ops::linear_log_probs", Head(hidden, weight, bias)
    log_prob, entropy = _rows(*_prepare(op, head, target, ignore_index, 0.0, scale, softcap))
    return log_prob.view(target.shape), entropy.view(target.shape)


def _rows(head: Head, target: Tensor, settings: Settings) -> tuple[Tensor, Tensor]:
    if not _can_sweep(head, target):
        return plain_rows(head, target, settings)
    return Rows.apply(*head, target, settings)  # type: ignore[no-any-return]


def _can_sweep(head: Head, target: Tensor) -> bool:
    if torch._C._are_functorch_transforms_active() or for_onnx.is_exporting():
        return False
    tensors = [x for x in (*head, target) if x is not None]
    return not any(
        forward_ad.unpack_dual(x).tangent is not None
        or torch._C._functorch.is_functorch_wrapped_tensor(x)
        or hasattr(x, "device_mesh")
        for x in tensors
    )


def _prepare(
    op: str,
    head: Head,
    target: Tensor,
    ignore_index: int,
    label_smoothing: float,
    scale: float,
    softcap: float | None,
) -> tuple[Head, Tensor, Settings]:
    """The checked arguments, with their rows along one axis."""
    _check_tensors(op, head, target)
    if not 0 <= label_smoothing <= 1:
        raise RuntimeError(f"{op}: 'label_smoothing' is {label_smoothing}, but must be in [0, 1].")
    if not math.isfinite(scale):
        raise RuntimeError(f"{op}: 'scale' is {scale}, but must be finite.")
    if softcap is not None and not 0 < softcap < math.inf:
        raise RuntimeError(f"{op}: 'softcap' is {softcap}. Give a positive number, or None.")
    settings = Settings(_operand_type(op, head), ignore_index, label_smoothing, scale, softcap)
    hidden = head.hidden.reshape(target.numel(), head.weight.shape[1])
    return head._replace(hidden=hidden), target.reshape(-1), settings


def _check_tensors(op: str, head: Head, target: Tensor) -> None:
    named = {**head._asdict(), "target": target}
    given = {name: x for name, x in named.items() if x is not None}
    hidden, weight, bias = head
    fits = weight.dim() == 2 and hidden.shape == (*target.shape, weight.shape[1])
    if not fits or (bias is not None and bias.shape != weight.shape[:1]):
        shapes = ", ".join(f"{name}: {list(x.shape)}" for name, x in given.items())
        raise RuntimeError(
            f"{op}: it takes hidden: [..., D], weight: [V, D], bias: [V] and target: [...], but is "
            f"given {shapes}."
        )
    if target.dtype != torch.int64:
        raise RuntimeError(f"{op}: 'target' is {target.dtype}. Give class numbers as int64.")
    if any(x.device != hidden.device for x in given.values()):
        devices = ", ".join(f"{name}: {x.device}" for name, x in given.items())
        raise RuntimeError(f"{op}: its tensors are on {devices}. Move them to one device.")


def _operand_type(op: str, head: Head) -> torch.dtype:
    types = {x.dtype for x in head if x is not None}
    device = head.weight.device.type
    is_autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    if is_autocast and types <= set(_FLOATS) - {torch.float64}:
        lower = torch.get_autocast_dtype(device)
        would_widen_again = device == "cpu" and not cpu_multiplies(lower)
        return torch.float32 if would_widen_again and head.weight.itemsize == 4 else lower
    if len(types) > 1 or head.weight.dtype not in _FLOATS:
        named = ", ".join(
            f"{name}: {x.dtype}" for name, x in head._asdict().items() if x is not None
        )
        raise RuntimeError(f"{op}: it is given {named}. Cast them to one floating type.")
    return head.weight.dtype


_library = torch.library.Library("opbridge_ops", "FRAGMENT")
_TENSORS = "Tensor hidden, Tensor weight, Tensor target, Tensor? bias=None"
_LOGITS = "float scale=1.0, float? softcap=None"
for _schema, _kernel in {
    f"linear_cross_entropy({_TENSORS}, str reduction='mean', int ignore_index=-100, "
    f"float label_smoothing=0.0, {_LOGITS}) -> Tensor": _cross_entropy,
    f"linear_log_probs({_TENSORS}, int ignore_index=-100, {_LOGITS})"
    " -> (Tensor, Tensor)": _log_probs,
}.items():
    _name = _library.define(_schema, tags=[torch.Tag.pt2_compliant_tag])
    for _key in "CompositeImplicitAutograd", "FuncTorchBatchedDecomposition":
        _library.impl(_name, _kernel, _key)
