"""Symbolic sizes, in terms of the extents of a graph's inputs."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch.utils._sympy import functions
from torch.utils._sympy.symbol import SymT, symbol_is_type

aten = torch.ops.aten
Json = Any
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_SIZE_QUERIES = (aten.sym_size, aten.sym_stride, aten.sym_numel, aten.sym_storage_offset)
_ROUNDINGS = (functions.FloorToInt, functions.CeilToInt, functions.TruncToInt)


class InexpressibleError(Exception):
    """Something that the graph format cannot say. PyTorch is left to run it."""


@dataclass(frozen=True)
class Source:
    """A placeholder, or one of its sizes, that equals ``scale * symbol + shift``."""

    node: fx.Node
    #: A method of tensors and its arguments, or nothing for a placeholder that is a number.
    reading: tuple[Any, ...]
    scale: int
    shift: int


def expression(value: Any) -> Any:
    return value.node.expr if isinstance(value, SYMBOLIC) else sympy.sympify(value)


def reads_only_sizes(node: fx.Node) -> bool:
    """Whether the call gives a number, and reads no tensor's elements for it."""

    def is_number(each: fx.Node) -> bool:
        return isinstance(each.meta.get("val"), (*SYMBOLIC, int, float))

    if isinstance(node.target, OpOverload):
        return is_number(node) and node.target.overloadpacket in _SIZE_QUERIES
    return all(map(is_number, [node, *node.all_input_nodes]))


def find_sources(placeholders: Iterable[fx.Node]) -> dict[Any, Source]:
    """For each symbol that the placeholders determine, the cheapest place to read it."""
    readings: list[tuple[fx.Node, tuple[Any, ...], Any]] = []
    for node in placeholders:
        value = node.meta.get("val")
        if isinstance(value, torch.SymInt):
            readings.append((node, (), value))
        elif isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested:
            readings += [(node, ("size", axis), size) for axis, size in enumerate(value.shape)]
            readings += [(node, ("stride", axis), step) for axis, step in enumerate(value.stride())]
            readings.append((node, ("storage_offset",), value.storage_offset()))

    candidates: dict[Any, list[Source]] = {}
    for node, reading, value in readings:
        if not isinstance(value, torch.SymInt):
            continue
        shift, rest = expression(value).as_coeff_Add()
        scale, symbol = rest.as_coeff_Mul()
        if symbol.is_Symbol and not symbol_is_type(symbol, SymT.UNBACKED_INT):
            candidates.setdefault(symbol, []).append(Source(node, reading, int(scale), int(shift)))
    return {
        symbol: min(sources, key=lambda s: (s.reading[:1] != ("size",), s.scale != 1, s.shift != 0))
        for symbol, sources in candidates.items()
    }


def difference(left: Json, right: Json) -> Json:
    return ["+", left, ["*", -1, right]]


def translate(value: Any, symbol: Callable[[Any], Json]) -> Json:
    """An integer, or a condition as 0 or 1, in the form that docs/formats.md describes."""
    if type(value) is int:
        return value
    term = expression(value)
    if term.is_Integer or isinstance(term, sympy.logic.boolalg.BooleanAtom):
        return int(term) if term.is_Integer else int(bool(term))
    if term.is_Symbol:
        return symbol(term)
    if isinstance(term, _ROUNDINGS):
        return _rounded(term, symbol)
    if _only_guards_against_overflow(term):
        return int(bool(term.xreplace(dict.fromkeys(term.free_symbols, sympy.Integer(2)))))
    parts = [translate(argument, symbol) for argument in term.args]
    if isinstance(term, sympy.Add):
        return ["+", *parts]
    if isinstance(term, sympy.Mul):
        return ["*", *parts]
    if isinstance(term, sympy.Pow | functions.PowByNatural) and parts[1] in range(1, 65):
        return ["*", *[parts[0]] * parts[1]]
    if isinstance(term, sympy.Max | functions.Max | sympy.Or):
        return ["max", *parts]
    if isinstance(term, sympy.Min | functions.Min | sympy.And):
        return ["min", *parts]
    if isinstance(term, functions.FloorDiv):
        return ["//", *parts]
    if isinstance(term, sympy.Mod | functions.Mod | functions.PythonMod):
        return difference(parts[0], ["*", parts[1], ["//", *parts]])
    if isinstance(term, sympy.Abs):
        return ["max", parts[0], ["*", -1, parts[0]]]
    if isinstance(term, sympy.Not):
        return difference(1, parts[0])
    if term.is_Relational:
        return compare(term.rel_op, *parts)
    raise InexpressibleError(f"the size {term}")


def _only_guards_against_overflow(term: Any) -> bool:
    """As ``n <= 2**63 - n`` does. It has one answer for all the sizes that tensors can have."""
    is_inequality = term.is_Relational and term.rel_op not in ("==", "!=")
    return is_inequality and abs((term.lhs - term.rhs).as_coeff_Add()[0]) >= 2**62


def _rounded(term: Any, symbol: Callable[[Any], Json]) -> Json:
    """Such as ``int(0.6 * n)`` and ``math.ceil(n / 2)``."""
    factor, real = term.args[0].as_coeff_Mul()

    def floor(sign: int) -> Json:
        if isinstance(real, functions.ToFloat):
            return ["scale", translate(real.args[0], symbol), sign * float(factor)]
        if isinstance(real, functions.IntTrueDiv) and factor == 1:
            top, bottom = (translate(argument, symbol) for argument in real.args)
            return ["//", ["*", sign, top], bottom]
        raise InexpressibleError(f"the size {term}")

    down, up = floor(1), ["*", -1, floor(-1)]
    if isinstance(term, functions.TruncToInt):
        return ["+", ["max", 0, down], ["min", 0, up]]
    return down if isinstance(term, functions.FloorToInt) else up


def compare(operator: str, left: Json, right: Json) -> Json:
    def exceeds(larger: Json, smaller: Json) -> Json:
        return ["min", 1, ["max", 0, difference(larger, smaller)]]

    above, below = exceeds(left, right), exceeds(right, left)
    unequal = ["+", above, below]
    failure = {"<=": above, ">=": below, "==": unequal}.get(operator)
    return difference(1, failure) if failure else {">": above, "<": below, "!=": unequal}[operator]


def plain_step(step: Any, *tensors: Tensor) -> Any:
    """A stride or an offset, with ``n`` for ``max(1, n)`` where ``n`` is an extent of ``tensors``.

    PyTorch writes strides so. The two differ only if that tensor is empty, and so is never read.
    """
    if type(step) is int or not expression(step).has(functions.Max):
        return step
    extents = (expression(size) for tensor in tensors for size in tensor.shape)
    return expression(step).xreplace({functions.Max(1, n): n for n in extents if not n.is_Integer})
