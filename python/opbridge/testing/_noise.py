"""Measures how far rounding can move each element of the reference's results.

The reference is run in float64, with the result of each operation shaken as if it were rounded.
For x = [1e4, 1e-4] and a relative shake of e:

    2 * x           moves by about [2e4 * e, 2e-4 * e]
    x - x.mean()    moves by about [1e4 * e, 5e3 * e]
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from opbridge.testing._cases import is_inexact
from opbridge.testing._evaluation import Key, Place, Results

#: These only select or copy. Backwards compare some of their results with the input.
_EXACT = """
    _to_copy _unsafe_view abs amax amin aminmax cat clone complex gather index index_select max
    maximum median min minimum nanmedian neg sort stack take topk where
"""
#: These round once for each term, so their operands are shaken too, and harder.
_SUMS = """
    addbmm addmm addmv baddbmm bmm convolution convolution_backward cumsum dot index_add mean mm mv
    nansum scatter_add sum
"""
_SUM_WEIGHT = 8
#: These hide terms that cancel, so they are taken apart.
_FUSED = """
    _fused_rms_norm_backward _log_softmax _log_softmax_backward_data _safe_softmax _softmax
    _softmax_backward_data binary_cross_entropy_with_logits elu_backward gelu gelu_backward
    glu_backward logsumexp mish_backward native_group_norm_backward native_layer_norm
    native_layer_norm_backward sigmoid_backward silu_backward softplus_backward tanh_backward
"""

_TRIALS = 16
#: The shakes are this small so that results move in proportion. They are scaled up afterwards.
_SMALL_STEP, _LARGE_STEP = 2.0**-44, 2.0**-36


@dataclass(frozen=True)
class Rounding:
    relative: float
    #: A value may also be off by this much, or be lost if it is smaller.
    underflow: float
    of_inputs: bool


@functools.cache
def _ops(names: str) -> frozenset[Any]:
    known = (getattr(torch.ops.aten, name, None) for name in names.split())
    return frozenset(op for op in known if op is not None)


@functools.cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    return dict(get_decompositions(list(_ops(_FUSED))))


class _Shaken(TorchDispatchMode):
    def __init__(self, rounding: Rounding, trial: int, step: float) -> None:
        super().__init__()
        self.rounding, self.step = rounding, step
        self.salts = itertools.count(1 + trial / 17, 0.618)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op in _decompositions():
            with self:
                return _decompositions()[op](*args, **kwargs)
        if op is torch.ops.aten._to_copy.default and kwargs.get("dtype") == torch.float32:
            kwargs = {**kwargs, "dtype": torch.float64}  # x.float() would erase the shakes.
        if op.is_view or op._schema.is_mutable or op.overloadpacket in _ops(_EXACT):
            return op(*args, **kwargs)
        if self.rounding.of_inputs and op.overloadpacket in _ops(_SUMS):
            args = tree_map_only(Tensor, lambda x: self.shake(x, _SUM_WEIGHT), args)
        return tree_map_only(Tensor, self.shake, op(*args, **kwargs))

    def shake(self, x: Tensor, weight: float = 1) -> Tensor:
        """Equal values are shaken alike, as they are rounded alike. So ties stay ties."""
        if not self.step or x.dtype not in (torch.float64, torch.complex128):
            return x
        bits = (x.real + 3 * x.imag if x.is_complex() else x).float().view(torch.int32)
        direction = (bits.double() * next(self.salts)).sin()
        lost = (self.rounding.underflow / x.abs()).nan_to_num(0).clamp(max=1)
        return x * (1 + direction * self.step * (weight + lost / self.rounding.relative))


def _rounded_copy(x: Tensor) -> Tensor:
    """A product is shaken, and a clone is not."""
    return x * 1 if is_inexact(x) else x.clone()


class Noise:
    """The trials of one case for one kind of rounding. Each is run when it is first needed."""

    def __init__(self, reference: Callable[[Place], Results], rounding: Rounding) -> None:
        self._reference, self._rounding = reference, rounding
        self._runs: dict[tuple[int, float], Results] = {}

    def estimates(self, key: Key) -> Iterator[Tensor]:
        """After each trial, the farthest that each element has moved so far."""
        farthest = torch.zeros((), dtype=torch.float64, device="cpu")
        for trial in range(_TRIALS):
            farthest = farthest.maximum(self._movement(key, trial))
            yield farthest

    def _movement(self, key: Key, trial: int) -> Tensor:
        runs = self._run(0, 0), self._run(trial, _SMALL_STEP), self._run(trial, _LARGE_STEP)
        values = [x for run in runs if is_inexact(x := run.get(key))]
        if len(values) < len(runs) or len({x.shape for x in values}) > 1:
            return torch.zeros((), dtype=torch.float64, device="cpu")
        still, small, large = values
        near, far = (small - still).detach().abs(), (large - still).detach().abs()
        # A jump, as of floor(2.0), is the same for both steps. It must not excuse an error.
        is_smooth = far.isfinite() & (far > near * (_LARGE_STEP / _SMALL_STEP / 2))
        return near.where(is_smooth, 0) * (self._rounding.relative / _SMALL_STEP)

    def _run(self, trial: int, step: float) -> Results:
        if (trial, step) not in self._runs:
            place = _rounded_copy if self._rounding.of_inputs else torch.clone
            try:
                with sdpa_kernel(SDPBackend.MATH), _Shaken(self._rounding, trial, step):
                    results = self._reference(place)
            except Exception:  # A shaken input may be out of the reference's range.
                results = {}
            self._runs[trial, step] = results
        return self._runs[trial, step]
