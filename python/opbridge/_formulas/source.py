"""The Python side of a native formula: it traces the function, runs it, and derives others."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opbridge import _native
from opbridge._formulas.dependencies import Dependencies
from opbridge._formulas.derivatives import DERIVATIONS, Function, Mask, Tensors
from opbridge._formulas.trace import Settings, Trace


@dataclasses.dataclass(frozen=True)
class Source:
    function: Function
    settings: Settings
    dependencies: Dependencies
    #: The same function on copies of what it writes, if it writes anything.
    pure: Function | None = None

    def trace(self, tensors: Tensors, scalars: Sequence[Any]) -> Trace:
        # Importing the tracer takes seconds.
        from opbridge._formulas.tracing import trace

        return trace(self.function, self.settings, self.dependencies, tensors, scalars)

    def run(self, tensors: Tensors, scalars: Sequence[Any]) -> Tensors:
        """Each result has memory of its own, as a graph's would."""
        results = self.function(tensors, scalars)
        return [
            y if y is None else y.detach().clone(memory_format=torch.contiguous_format)
            for y in results
        ]

    def open(self, tensors: Tensors, scalars: Sequence[Any], known: Tensors) -> Tensors:
        results = (self.pure or self.function)(tensors, scalars)
        return list(map(_with_value, results, known)) if known else results

    def derive(self, how: int, mask: Mask) -> Any:
        function = DERIVATIONS[how](self.settings.name, self.pure or self.function, mask)
        settings = dataclasses.replace(self.settings, is_derived=True)
        return Source(function, settings, self.dependencies)


def _with_value(result: Tensor | None, value: Tensor | None) -> Tensor | None:
    if result is None or value is None:
        return value
    result = result.clone()
    result.detach().copy_(value)
    return result


class Wrapper:
    """A source whose every call runs Python, round another's compiled formula."""

    def __init__(self, inner: Source) -> None:
        self.inner, self.compiled = inner, _native.Formula(inner)

    def trace(self, tensors: Tensors, scalars: Sequence[Any]) -> Trace:
        return Trace()

    def open(self, tensors: Tensors, scalars: Sequence[Any], known: Tensors) -> Tensors:
        return self.inner.open(tensors, scalars, known)
