"""The symbols for a call's sizes and scalars in one trace, and what that assumed of them."""

import math
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch import Tensor
from torch._dynamo.source import ConstantSource
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from opbridge._compiler.sizes import InexpressibleError
from opbridge._formulas.trace import Tokens

#: By the name of sympy's class, or of PyTorch's.
_OPERATORS = {
    name: token
    for token, names in {
        "+": "Add",
        "*": "Mul",
        "/": "FloatTrueDiv IntTrueDiv",
        "//": "FloorDiv CleanDiv",
        "%": "Mod PythonMod",
        "**": "Pow FloatPow PowByNatural",
        "min": "Min And",
        "max": "Max Or",
        "==": "Equality",
        "!=": "Unequality",
        "<": "StrictLessThan",
        "<=": "LessThan",
        ">": "StrictGreaterThan",
        ">=": "GreaterThan",
        "floor": "floor FloorToInt",
        "ceil": "ceiling CeilToInt",
        "trunc": "TruncToInt TruncToFloat",
        "abs": "Abs",
        "sqrt": "OpaqueUnaryFn_sqrt",
        "not": "Not",
    }.items()
    for name in names.split()
}


def _is_in_key(value: Any) -> bool:
    """``formulas/formula.cpp`` keeps such a scalar's traces apart by its value."""
    if type(value) is float:
        return not math.isfinite(value) or (value == 0 and math.copysign(1, value) < 0)
    return type(value) is not int or abs(value) >= 2**53


class Symbols:
    def __init__(self) -> None:
        self._env = ShapeEnv(duck_shape=False)
        self.mode = FakeTensorMode(shape_env=self._env, allow_fallback_kernels=False)
        #: How each symbol is read from a call, and its value in this one.
        self._readings: dict[Any, tuple[Tokens, float]] = {}
        self._fixed: list[Tokens] = []

    def tensor(self, position: int, x: Tensor | None, is_free: bool) -> Tensor | None:
        if x is None:
            return None
        sizes = [
            size if size < 2 else self._number(size, [position, axis, "size"], is_free)
            for axis, size in enumerate(x.shape)
        ]
        with self.mode:
            return torch.empty(sizes, dtype=x.dtype, device=x.device)

    def scalar(self, position: int, value: Any, is_free: bool) -> Any:
        return value if _is_in_key(value) else self._number(value, [position, "scalar"], is_free)

    def _number(self, value: Any, reading: Tokens, is_free: bool) -> Any:
        if not is_free:
            self._fixed.append([*reading, value, "=="])
            return value
        source = ConstantSource(f"number_{len(self._readings)}")
        create = (
            self._env.create_symbol
            if reading[-1] == "size"
            else self._env.create_unspecified_symbol
        )
        symbol = create(value, source, DimDynamic.DYNAMIC)
        self._readings[symbol] = reading, value
        wrap = self._env.create_symintnode if type(value) is int else self._env.create_symfloatnode
        return wrap(symbol, hint=value)

    def tokens(self, term: Any) -> Tokens:
        """Raises InexpressibleError for a function that native code does not have."""
        if isinstance(term, sympy.logic.boolalg.BooleanAtom):
            return [int(bool(term))]
        if term.is_Number:
            return [float(term)]
        if term in self._readings:
            return self._readings[term][0]
        kind = type(term).__name__
        if kind in ("ToFloat", "Identity"):
            return self.tokens(term.args[0])
        if kind not in _OPERATORS:
            raise InexpressibleError(f"the number {term}")
        first, *others = map(self.tokens, term.args)
        rest = [token for other in others for token in (*other, _OPERATORS[kind])]
        return [*first, *(rest or [_OPERATORS[kind]])]

    def conditions(self) -> list[Tokens]:
        """Under these, the function takes the branches that it took, and its shapes agree."""
        conditions = list(self._fixed)
        for term in dict.fromkeys(
            each.canonical if each.is_Relational else each for each in self._assumptions()
        ):
            if term is sympy.true or not term.free_symbols <= self._readings.keys():
                continue
            try:
                conditions.append(self.tokens(term))
            except InexpressibleError:
                readings = (self._readings[symbol] for symbol in term.free_symbols)
                conditions += [[*reading, value, "=="] for reading, value in readings]
        return conditions

    def _assumptions(self) -> Iterator[Any]:
        yield from (guard.expr for guard in self._env.guards)
        yield from (
            each.expr for checks in self._env.deferred_runtime_asserts.values() for each in checks
        )
        for symbol in self._readings:
            yield sympy.Eq(symbol, self._env.replace(symbol))
            bounds = self._env.var_to_range[symbol]
            is_in_key = self._readings[symbol][0][-1] == "size" and bounds.lower == 2
            if (bounds.lower.is_Integer or bounds.lower.is_Float) and not is_in_key:
                yield sympy.Ge(symbol, bounds.lower, evaluate=False)
            if bounds.upper.is_Integer or bounds.upper.is_Float:
                yield sympy.Le(symbol, bounds.upper, evaluate=False)
