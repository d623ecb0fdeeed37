"""The ops that are traced as the simpler ones in the op table."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions

aten, prims = torch.ops.aten, torch.ops.prims

#: PyTorch's own formulas serve for these. An op that is no faster in pieces is not listed.
_NAMES = """
    _fused_rms_norm _fused_rms_norm_backward _log_softmax _log_softmax_backward_data
    _native_batch_norm_legit _native_batch_norm_legit_no_training _safe_softmax _softmax
    _softmax_backward_data addcdiv addcmul elu elu_backward gelu_backward glu hardsigmoid_backward
    hardswish_backward hardtanh_backward leaky_relu_backward lerp logsumexp mish mish_backward
    mse_loss mse_loss_backward native_dropout_backward native_layer_norm native_layer_norm_backward
    sigmoid_backward silu_backward softplus softplus_backward tanh_backward threshold
    threshold_backward
"""


def _convert(x: Tensor, dtype: torch.dtype) -> Any:
    return aten._to_copy(x, dtype=dtype)


def _var_mean(
    x: Tensor, dim: Sequence[int] | None = None, *, correction: Any = None, keepdim: bool = False
) -> Any:
    """In two sweeps, so that a large mean costs the variance no digits."""
    if not x.is_floating_point():
        return NotImplemented
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    axes = list(dim or range(x.dim()))
    centred = wide - wide.mean(axes, keepdim=True)
    count: Any = 1
    for axis in axes if x.dim() else []:
        count *= x.shape[axis]
    freedom = torch.sym_max(count - (1 if correction is None else correction), 0)
    variance = (centred * centred).sum(axes, keepdim=keepdim) / freedom
    mean = wide.mean(axes, keepdim=True)
    return variance.to(x.dtype), (mean if keepdim else mean.squeeze(axes)).to(x.dtype)


def _var(x: Tensor, *args: Any, **kwargs: Any) -> Any:
    return _var_mean(x, *args, **kwargs)[0] if x.is_floating_point() else NotImplemented


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    table: dict[Any, Any] = get_decompositions([getattr(aten, name) for name in _NAMES.split()])
    return table | {
        prims.convert_element_type.default: _convert,
        aten.var_mean.correction: _var_mean,
        aten.var.correction: _var,
    }
