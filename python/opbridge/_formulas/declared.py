"""Lets a module's own ``<op>_backward_backward`` give the values of its formula's derivatives.

Once an op has a formula, the results of its backward get their history from that, so that they have
derivatives of every order. Those that the module declares must still win.
"""

from collections.abc import Sequence
from typing import Any

from opbridge._formulas.derivatives import DERIVATIONS, Function, Mask, Tensors, reverse
from opbridge._formulas.source import Source, Wrapper
from opbridge._formulas.trace import Trace


class Declared(Wrapper):
    def __init__(self, inner: Source, declared: Function, order: int, most: int) -> None:
        """``declared`` gives the derivative of this ``order`` through the module's ops alone."""
        super().__init__(inner)
        self._declared = Source(declared, inner.settings, inner.dependencies)
        self._order, self._most = order, most

    def trace(self, tensors: Tensors, scalars: Sequence[Any]) -> Trace:
        """Native code has tried the declared forward and backward already."""
        return self.inner.trace(tensors, scalars) if self._order < 2 else Trace()

    def run(self, tensors: Tensors, scalars: Sequence[Any]) -> Tensors:
        if self._order < 2:
            return self.inner.run(tensors, scalars)
        try:
            return self._declared.run(tensors, scalars)
        except NotImplementedError:  # The module lacks this gradient, dtype or device.
            return self.compiled.run(tensors, scalars)

    def derive(self, how: int, mask: Mask) -> Any:
        inner = self.inner.derive(how, mask)
        if DERIVATIONS[how] is not reverse or self._order == self._most:
            return inner
        return Declared(
            inner, self._declared.derive(how, mask).function, self._order + 1, self._most
        )
