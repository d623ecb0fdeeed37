"""Compares results element by element, each within what rounding can explain."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from opbridge.testing._cases import is_inexact, widen
from opbridge.testing._evaluation import Key, Place, Results
from opbridge.testing._noise import Noise, Rounding


def _computed_in(dtype: torch.dtype) -> torch.finfo:
    return torch.finfo(dtype if dtype in (torch.float64, torch.complex128) else torch.float32)


class Tolerance:
    """For the results of one case."""

    def __init__(
        self, reference: Callable[[Place], Results], rtol: float | None, atol: float | None
    ) -> None:
        self._noise = functools.cache(functools.partial(Noise, reference))
        self._rtol, self._atol = rtol, atol

    def mismatch(self, key: Key, actual: Tensor | None, wanted: Tensor | None) -> str | None:
        """What is wrong with `actual`, if anything is."""
        if actual is None or wanted is None or actual.shape != wanted.shape:
            ours, theirs = ("None" if x is None else list(x.shape) for x in (actual, wanted))
            return None if ours == theirs else f"Its shape is {ours}, but should be {theirs}."
        if not is_inexact(actual):
            return self._integer_mismatch(actual.cpu(), wanted.to("cpu", actual.dtype))
        dtype, actual, wanted = actual.dtype, widen(actual), widen(wanted)
        # This covers infinities, and values that are too large for the dtype.
        same = (actual == wanted) | (actual.isnan() & wanted.isnan())
        same |= actual.isinf() & (actual == widen(wanted.to(dtype)))
        error = (actual - wanted).abs()
        for bound in self._bounds(key, dtype, wanted.abs().nan_to_num(0, 0, 0)):
            wrong = ~(same | (error <= bound))
            if not wrong.any():
                return None
        return _explain(actual, wanted, bound, wrong)

    def _integer_mismatch(self, actual: Tensor, wanted: Tensor) -> str | None:
        try:
            torch.testing.assert_close(actual, wanted, rtol=self._rtol or 0, atol=self._atol or 0)
        except AssertionError as error:
            return str(error)
        return None

    def _bounds(self, key: Key, dtype: torch.dtype, size: Tensor) -> Iterator[Tensor]:
        """They only grow, so a result that is within an early one needs no more trials."""
        stored, computed = torch.finfo(dtype), _computed_in(dtype)
        rtol = max(stored.eps, 64 * computed.eps) if self._rtol is None else self._rtol
        floor = max(stored.tiny * stored.eps, computed.tiny) if self._atol is None else self._atol
        bound = rtol * size + floor
        yield bound
        if self._atol is None:
            yield from (bound + noise for noise in self._estimates(key, dtype, size))

    def _estimates(self, key: Key, dtype: torch.dtype, size: Tensor) -> Iterator[Tensor]:
        stored, computed = torch.finfo(dtype), _computed_in(dtype)
        arithmetic = self._noise(Rounding(8 * computed.eps, computed.tiny, of_inputs=True))
        if stored.bits != 16:
            yield from arithmetic.estimates(key)
            return
        # Values pass through memory in 16 bits: `saved` outputs, and the terms of a gradient that
        # autograd sums. One kernel makes an output, so there the allowance has a limit.
        storage = self._noise(Rounding(2 * stored.eps, stored.tiny * stored.eps, of_inputs=False))
        limit = torch.inf if key.order else stored.eps * float(size.max())
        for fine, coarse in zip(arithmetic.estimates(key), storage.estimates(key), strict=True):
            yield fine + coarse.clamp(max=limit)


def _explain(actual: Tensor, wanted: Tensor, bound: Tensor, wrong: Tensor) -> str:
    excess = ((actual - wanted).abs() / bound).nan_to_num(torch.inf).where(wrong, 0)
    at = tuple(int(index) for index in torch.unravel_index(excess.argmax(), excess.shape))
    return (
        f"{int(wrong.sum())} of {wrong.numel()} elements are wrong. The worst, at {list(at)}, is "
        f"{actual[at].item()!r}, but should be within {bound[at].item():.2g} of "
        f"{wanted[at].item()!r}.\nIf the kernel is meant to be less exact, give rtol and atol."
    )
