"""Whether two recordings of a model compute the same."""

import functools
from collections.abc import Hashable, Mapping
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch._ops import OpOverload

from opbridge._compiler.aliasing import written_by
from opbridge._compiler.calls import named_arguments
from opbridge._compiler.recording import Recording, is_literal
from opbridge._compiler.sizes import SYMBOLIC, expression, reads_only_sizes
from opbridge._convention import build_result, describe_result

aten = torch.ops.aten
Sizes = Mapping[Any, Any]

_ASSERTIONS = (
    aten._assert_scalar,
    aten._assert_tensor_metadata,
    aten.sym_constrain_range,
    aten.sym_constrain_range_for_size,
)
#: Tracing leaves these out where it sees that they change nothing.
_OPTIONAL = (aten.alias, aten.contiguous, aten.slice, aten.to)


def behave_alike(main: Recording, other: Recording, fixed: Sizes | None = None) -> bool:
    """``fixed`` has the values that some of the first one's symbols had in the second."""
    numbers: dict[Hashable, int] = {}
    first = _Behaviour(main, fixed or {}, numbers)
    second = _Behaviour(other, symbols_in_common(main, other, fixed or {}), numbers)
    return (first.inputs, first.effects, first.result) == (
        second.inputs,
        second.effects,
        second.result,
    )


def give_same_result(main: Recording, other: Recording) -> bool:
    """As if nothing were written or drawn at random on the way."""
    numbers: dict[Hashable, int] = {}
    first = _Behaviour(main, {}, numbers, has_effects=False)
    second = _Behaviour(other, symbols_in_common(main, other, {}), numbers, has_effects=False)
    return bool(first.result == second.result)


def input_sizes(recording: Recording) -> list[Any]:
    """The extents of the tensors, and the integers that vary."""
    values = (node.meta.get("val") for node in recording.inputs)
    groups = (
        x.shape if isinstance(x, Tensor) else [x] * (type(x) is int or isinstance(x, SYMBOLIC))
        for x in values
    )
    return [expression(size) for group in groups for size in group]


def symbols_in_common(main: Recording, other: Recording, fixed: Sizes) -> Sizes:
    """The second one's symbols, in terms of the first's."""
    pairs = zip(input_sizes(other), input_sizes(main), strict=True)
    return {own: size.xreplace(fixed) for own, size in pairs if own.is_Symbol}


class _Behaviour:
    """Numbers each value by how it was computed, so that names and order play no part."""

    def __init__(
        self,
        recording: Recording,
        sizes: Sizes,
        numbers: dict[Hashable, int],
        has_effects: bool = True,
    ) -> None:
        self._recording, self._numbers, self._has_effects = recording, numbers, has_effects
        self._size = functools.cache(lambda size: _text(size.xreplace(sizes)))
        self._values: dict[fx.Node, Hashable] = {}
        self.effects: list[Hashable] = []
        *nodes, output = recording.graph.nodes
        for node in nodes:
            self._values[node] = self._value(node)
        self.inputs = [self._values[node] for node in recording.inputs]
        structure = describe_result(recording.program.call_spec.out_spec)
        self.result = build_result(structure, map(self._describe, output.args[0]))

    def _value(self, node: fx.Node) -> Hashable:
        value = node.meta.get("val")
        packet = getattr(node.target, "overloadpacket", None)
        if node.op == "placeholder":
            return self._placeholder(node)
        if node.op == "get_attr":
            return self._number(node.meta["code"])
        if packet in _ASSERTIONS or reads_only_sizes(node):
            return self._describe(value)
        if packet in _OPTIONAL and self._describe(value) == self._type_of(node.args[0]):
            return self._describe(node.args[0])
        if not self._has_effects and written_by(node)[:1] == list(node.args[:1]) != []:
            return self._describe(node.args[0])
        call = (node.target, node.meta["autocast"], self._describe(_arguments(node)))
        number = self._number((*call, self._describe(value), len(self.effects)))
        if self._has_effects and _has_effect(node):
            self.effects.append(number)
        return number

    def _placeholder(self, node: fx.Node) -> Hashable:
        tensor = self._recording.state.get(node)
        if isinstance(tensor, Tensor):
            identity = repr(tensor.tolist()) if node.users and is_literal(node) else id(tensor)
            return self._number((identity, self._type_of(node)))
        if isinstance(node.meta.get("val"), Tensor):
            return self._number((node.name, self._type_of(node)))
        return self._type_of(node)

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _type_of(self, node: Any) -> Hashable:
        return self._describe(node.meta.get("val"))

    def _describe(self, value: Any) -> Hashable:
        if isinstance(value, fx.Node):
            return self._values[value]
        if isinstance(value, Tensor):
            return value.dtype, value.device, self._describe(value.shape)
        if isinstance(value, SYMBOLIC):
            return self._size(expression(value))
        if isinstance(value, list | tuple):
            return tuple(map(self._describe, value))
        return self._describe(sorted(value.items())) if isinstance(value, dict) else repr(value)


def _text(size: Any) -> str:
    size = sympy.sympify(size)
    return repr(float(size)) if size.is_Float else str(sympy.expand(size))


def _arguments(node: fx.Node) -> Any:
    if not isinstance(node.target, OpOverload):
        return node.args, node.kwargs
    given = named_arguments(node)
    drops_nothing = "train" in given and given.get("p", given.get("dropout")) == 0
    return given | {"train": False} if drops_nothing else given


def _has_effect(node: fx.Node) -> bool:
    op = node.target
    if not isinstance(op, OpOverload):
        return isinstance(op, torch._ops.HigherOrderOperator)
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    return is_random or op.namespace != "aten" or not op._schema.returns or bool(written_by(node))
