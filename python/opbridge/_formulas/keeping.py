"""A forward that keeps values for its backward, where computing them again would be slow.

Which gradients a caller wants shows only in its first backward. Both passes are then traced as one
and split, and later calls run that forward. What it keeps joins the operands of a formula whose
function ignores them, so every other derivative still follows from the function alone.
"""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

from opbridge import _native
from opbridge._formulas.derivatives import DERIVATIONS, Mask, Tensors, reverse
from opbridge._formulas.source import Source, Wrapper
from opbridge._formulas.trace import Trace


@dataclasses.dataclass(frozen=True)
class _Passes:
    """The source of the forward for one choice of gradients. Each trace of it has its backward."""

    source: Source
    wanted: Mask
    seeded: Mask

    def trace(self, tensors: Tensors, scalars: Sequence[Any]) -> Trace:
        # Importing the tracer takes seconds.
        from opbridge._formulas.tracing import trace_both_passes

        source = self.source
        forward, backward = trace_both_passes(
            source.function,
            source.settings,
            source.dependencies,
            tensors,
            scalars,
            self.wanted,
            self.seeded,
        )
        if backward is None:
            return forward
        ignoring = dataclasses.replace(
            source,
            function=lambda given, scalars: source.function(given[: len(self.wanted)], scalars),
        )
        kept = _Kept(ignoring, self, backward, len(forward.results) - len(self.seeded))
        return dataclasses.replace(
            forward, companion=(_native.Formula(kept), _native.Formula(kept.backward()))
        )


class _Kept:
    """Its operands are the tensors and then the kept values. Its results are always known."""

    def __init__(self, source: Source, passes: _Passes, backward: Trace, count: int) -> None:
        self._source, self._passes, self._backward = source, passes, backward
        self._mask = (*passes.wanted, *[False] * count)
        self.open = source.open

    def backward(self) -> "_KeptBackward":
        inner = self._source.derive(DERIVATIONS.index(reverse), self._mask)
        return _KeptBackward(inner, self._passes.seeded, self._backward)

    def derive(self, how: int, mask: Mask) -> Any:
        is_expected = DERIVATIONS[how] is reverse and tuple(mask) == self._mask
        return self.backward() if is_expected else self._source.derive(how, mask)


class _KeptBackward:
    def __init__(self, source: Source, seeded: Mask, backward: Trace) -> None:
        self._source, self._seeded, self._backward = source, seeded, backward
        self.run, self.open, self.derive = source.run, source.open, source.derive

    def trace(self, tensors: Tensors, scalars: Sequence[Any]) -> Trace:
        is_expected = _present(tensors[-len(self._seeded) :]) == self._seeded
        return self._backward if is_expected else self._source.trace(tensors, scalars)


def _present(tensors: Tensors) -> tuple[bool, ...]:
    return tuple(x is not None for x in tensors)


class _FirstBackward(Wrapper):
    """For a forward that kept nothing."""

    def __init__(self, keeper: "Keeper", inner: Source, wanted: Mask) -> None:
        super().__init__(inner)
        self._keeper, self._wanted = keeper, tuple(wanted)

    def derive(self, how: int, mask: Mask) -> Any:
        self._keeper.recomputes = True
        return self.inner.derive(how, mask)

    def run(self, tensors: Tensors, scalars: Sequence[Any]) -> Tensors:
        inputs, seeds = tensors[: len(self._wanted)], tensors[len(self._wanted) :]
        forward = self._keeper.expect(self._wanted, _present(seeds))
        if (companion := forward.companion(inputs, scalars)) is None:
            return self.compiled.run(tensors, scalars)
        kept = forward.run(inputs, scalars)[len(seeds) :]
        grads: Tensors = companion[1].run([*inputs, *kept, *seeds], scalars)
        return grads[: len(inputs)]


class Keeper:
    """The source of a function's formula, which learns from the backwards that it is asked for."""

    def __init__(self, source: Source) -> None:
        self._source, self.open = source, source.open
        self._forwards: dict[tuple[Mask, Mask], _native.Formula] = {}
        self._expected: tuple[Mask, Mask] | None = None
        self._tracked: list[bool] = []
        #: Whether its callers ask for derivatives that the kept values do not serve.
        self.recomputes = False

    def derive(self, how: int, mask: Mask) -> Any:
        inner = self._source.derive(how, mask)
        return _FirstBackward(self, inner, mask) if DERIVATIONS[how] is reverse else inner

    def expect(self, wanted: Mask, seeded: Mask) -> _native.Formula:
        if (wanted, seeded) not in self._forwards:
            self._forwards[wanted, seeded] = _native.Formula(_Passes(self._source, wanted, seeded))
        self.recomputes |= self._expected not in (None, (wanted, seeded))
        self._expected = wanted, seeded
        return self._forwards[wanted, seeded]

    def apply(self, tensors: Sequence[Any], scalars: Sequence[Any]) -> Tensors | None:
        """For plain tensors. None unless a backward like the last one can follow."""
        if (tracked := [x.requires_grad for x in tensors]) != self._tracked:
            self._tracked, self._expected = tracked, None
        expected = self._expected
        if expected is None or any(map(operator.gt, expected[0], tracked)):
            return None
        forward, count = self._forwards[expected], len(expected[1])
        if (companion := forward.companion(tensors, scalars)) is None:
            return None
        results = forward.run(tensors, scalars)
        applied: Tensors = companion[0].apply(
            [*tensors, *results[count:]], scalars, results[:count]
        )
        return applied
