"""The ops that are traced as the simpler ones in the op table."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._pytree import tree_map_only

aten, prims = torch.ops.aten, torch.ops.prims
Formula = Callable[..., Any]
_NO_REDUCTION, _MEAN = 0, 1

#: PyTorch's own formulas serve for these. An op that is no faster in pieces is not listed.
_NAMES = """
    _fused_rms_norm _fused_rms_norm_backward _log_softmax _log_softmax_backward_data
    _native_batch_norm_legit _native_batch_norm_legit_no_training _safe_softmax _softmax
    _softmax_backward_data addcdiv addcmul elu elu_backward gelu_backward glu hardsigmoid_backward
    hardswish_backward hardtanh_backward leaky_relu_backward lerp logsumexp mish mish_backward
    mse_loss mse_loss_backward native_dropout_backward native_group_norm_backward native_layer_norm
    native_layer_norm_backward select_backward sigmoid_backward silu_backward slice_backward
    softplus softplus_backward tanh_backward threshold threshold_backward
"""
#: The ops on lists that optimizers use. Item by item, each parameter's update is one kernel.
_FOR_EACH = "add addcdiv addcmul div lerp maximum mul neg pow reciprocal sign sqrt sub"


#: The CPU computes these in float32 for 16-bit inputs. PyTorch's formulas round a threshold first,
#: and its fake kernels give the norms' statistics other dtypes than its real ones.
_IN_FLOAT32 = (
    aten._batch_norm_no_update.default,
    aten._batch_norm_with_update_functional.default,
    aten._native_batch_norm_legit.no_stats,
    aten._native_batch_norm_legit_functional.default,
    aten._native_batch_norm_legit_no_training.default,
    aten.batch_norm_backward.default,
    aten.hardtanh_backward.default,
    aten.native_batch_norm_backward.default,
    aten.native_group_norm.default,
    aten.native_group_norm_backward.default,
    aten.native_layer_norm.default,
    aten.native_layer_norm_backward.default,
    aten.threshold.default,
    aten.threshold_backward.default,
)


def _convert(x: Tensor, dtype: torch.dtype) -> Any:
    return aten._to_copy(x, dtype=dtype)


def _var_mean(
    x: Tensor, dim: Sequence[int] | None = None, *, correction: Any = None, keepdim: bool = False
) -> Any:
    """In two sweeps, so that a large mean costs the variance no digits."""
    if not x.is_floating_point() or correction not in (None, 0, 1):
        return NotImplemented
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    axes = list(dim or range(x.dim()))
    centred = wide - wide.mean(axes, keepdim=True)
    count: Any = 1
    for axis in axes if x.dim() else []:
        count *= x.shape[axis]
    freedom = torch.sym_max(count - int(correction != 0), 0)
    variance = (centred * centred).sum(axes, keepdim=keepdim) / freedom
    mean = wide.mean(axes, keepdim=True)
    return variance.to(x.dtype), (mean if keepdim else mean.squeeze(axes)).to(x.dtype)


def _var(x: Tensor, *args: Any, **kwargs: Any) -> Any:
    both = _var_mean(x, *args, **kwargs)
    return both if both is NotImplemented else both[0]


def _group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, *sizes: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """All of it has the groups as an axis, so that it is one kernel."""
    *_, groups, eps = sizes
    wide = x.to(torch.promote_types(x.dtype, torch.float32)).unflatten(1, (groups, -1))
    variance, mean = _var_mean(wide, range(2, wide.dim()), correction=0, keepdim=True)
    inverse = torch.rsqrt(variance + eps)
    y = (wide - mean) * inverse
    by_channel = [*wide.shape[1:3], *[1] * (x.dim() - 2)]
    y = y if weight is None else y * weight.reshape(by_channel)
    y = y if bias is None else y + bias.reshape(by_channel)
    return y.to(x.dtype).flatten(1, 2), mean.flatten(1).to(x.dtype), inverse.flatten(1).to(x.dtype)


def _picks(target: Tensor, weight: Tensor | None, ignored: int) -> Any:
    """For a loss: whether each row counts, its class, and the class's weight or None."""
    counts = target != ignored
    classes = torch.where(counts, target, 0)
    return counts, classes, None if weight is None else weight.gather(0, classes)


def _is_plain_loss(x: Tensor, target: Tensor) -> bool:
    """In 16 bits, PyTorch rounds its running sums."""
    return x.dim() == 2 and x.itemsize >= 4 and target.dtype is torch.int64


def _nll_loss(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> Any:
    if not _is_plain_loss(x, target):
        return NotImplemented
    counts, classes, weights = _picks(target, weight, ignored)
    picked = -x.gather(1, classes[:, None])[:, 0]
    losses = torch.where(counts, picked if weights is None else picked * weights, 0)
    if reduction == _NO_REDUCTION:
        return losses, x.new_zeros(())
    total = (counts.to(x.dtype) if weights is None else torch.where(counts, weights, 0)).sum()
    return losses.sum() / total if reduction == _MEAN else losses.sum(), total


def _nll_loss_backward(grad: Tensor, x: Tensor, target: Tensor, *settings: Any) -> Any:
    weight, reduction, ignored, total = settings
    if not _is_plain_loss(x, target) or not statically_known_true(x.shape[1] < 2**31):
        return NotImplemented
    counts, classes, weights = _picks(target, weight, ignored)
    grad = -(grad / total if reduction == _MEAN else grad)
    grad = torch.where(counts, grad if weights is None else grad * weights, 0)
    # In int32, the comparison has as many lanes as the floats beside it.
    columns = torch.arange(x.shape[1], dtype=torch.int32, device=x.device)
    return torch.where(columns == classes.int()[:, None], grad[:, None], 0)


def _for_floats(formula: Formula) -> Formula:
    def run(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return formula(x, *args, **kwargs) if x.is_floating_point() else NotImplemented

    return run


def _item_by_item(name: str) -> Formula:
    def run(*args: Any, **kwargs: Any) -> Any:
        count = next(len(each) for each in args if isinstance(each, list | tuple))
        items = zip(*(x if isinstance(x, list | tuple) else [x] * count for x in args), strict=True)
        if name.startswith("addc"):
            return [getattr(torch, name)(*item[:3], value=(*item, 1)[3]) for item in items]
        return [
            getattr(torch, "clamp_min" if name == "maximum" else name)(*item, **kwargs)
            for item in items
        ]

    return run


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _in_float32(op: Any, formula: Formula | None) -> Formula:
    """The first result keeps the input's dtype. The others are float32 if a parameter is."""

    def run(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not x.is_cpu or x.dtype not in (torch.float16, torch.bfloat16):
            return NotImplemented if formula is None else formula(x, *args, **kwargs)
        is_mixed = any(isinstance(each, Tensor) and each.dtype is torch.float32 for each in args)
        results = op(*tree_map_only(Tensor, Tensor.float, (x, *args)), **kwargs)
        if isinstance(results, Tensor):
            return results.to(x.dtype)
        dtypes = [x.dtype] + [torch.float32 if is_mixed else x.dtype] * (len(results) - 1)
        pairs = zip(results, dtypes, strict=True)
        return tuple(y.to(dtype) if _is_float(y) else y for y, dtype in pairs)

    return run


@functools.cache
def decompositions() -> dict[Any, Formula]:
    table: dict[Any, Any] = get_decompositions([getattr(aten, name) for name in _NAMES.split()])
    table[aten.native_group_norm.default] = _group_norm
    for name in _FOR_EACH.split():
        packet = getattr(aten, f"_foreach_{name}")
        for overload in {"default", "List", "Scalar", "ScalarList"} & set(packet.overloads()):
            table[getattr(packet, overload)] = _item_by_item(name)
    table |= {op: _in_float32(op, table.get(op)) for op in _IN_FLOAT32}
    return table | {
        aten.addcmul.default: _for_floats(table[aten.addcmul.default]),
        prims.convert_element_type.default: _convert,
        aten.var_mean.correction: _var_mean,
        aten.var.correction: _var,
        aten.nll_loss_forward.default: _nll_loss,
        aten.nll_loss_backward.default: _nll_loss_backward,
    }
