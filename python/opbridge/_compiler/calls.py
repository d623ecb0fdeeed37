"""An FX node's op and arguments, in the graph format."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch.utils._pytree import tree_map

from opbridge._compiler.sizes import SYMBOLIC, InexpressibleError, Json, expression, translate

DTYPES = frozenset(
    "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64 "  # noqa: SIM905
    "complex64 complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz "
    "float8_e8m0fnu".split()
)


def torch_name(value: object) -> str:
    return str(value).removeprefix("torch.")


@dataclass
class Call:
    op: OpOverload[..., Any]
    operands: list[fx.Node] = field(default_factory=list)
    arguments: dict[str, Json] = field(default_factory=dict)
    #: The operands that stand for a part of their node's tensor: its shape, strides and offset.
    parts: dict[int, dict[str, Json]] = field(default_factory=dict)
    #: For each item of the node's value, its position among the step's results.
    picks: dict[int, int] = field(default_factory=dict)

    @property
    def is_pure(self) -> bool:
        is_random = torch.Tag.nondeterministic_seeded in self.op.tags
        if self.arguments.get("dropout_p") in (0, {"float": 0}):
            is_random = False
        return self.op.namespace == "aten" and not is_random and bool(self.op._schema.returns)


def draws_at_random(node: fx.Node) -> bool:
    """Attention and recurrent layers have the tag of a random op even with no dropout."""
    if (
        not isinstance(node.target, OpOverload)
        or torch.Tag.nondeterministic_seeded not in node.target.tags
    ):
        return False
    defaults = {each.name: each.default_value for each in node.target._schema.arguments}
    given = defaults | named_arguments(node)
    is_off = given.get("train") is False or given.get("training") is False
    is_dropout = "dropout" in node.target.name()
    return not (is_off or given.get("dropout_p", given.get("p" if is_dropout else "dropout")) == 0)


def module_path(node: fx.Node) -> str:
    """Of the innermost module that made the call."""
    stack = list(node.meta.get("nn_module_stack", {}).values())
    return str(stack[-1][0]) if stack else ""


def named_arguments(node: fx.Node) -> dict[str, Any]:
    op: Any = node.target
    names = (argument.name for argument in op._schema.arguments)
    return dict(zip(names, node.args, strict=False)) | dict(node.kwargs)


def read_call(node: fx.Node, symbol: Callable[[Any], Json]) -> Call:
    """Raises InexpressibleError unless the node can be a step."""
    op: Any = node.target
    given: dict[str, Any]
    written: dict[str, int] = {}
    parts: dict[str, dict[str, Any]] = {}
    if getattr(op, "__name__", "") in ("auto_functionalized", "auto_functionalized_v2"):
        op, given = node.args[0], dict(node.kwargs)
        parts = _written_parts(given)
        written = _written_arguments(op, given, parts)
    elif isinstance(op, OpOverload) and not op._schema.is_mutable:
        given = named_arguments(node)
    else:
        raise InexpressibleError("it is no operator of the dispatcher, or it writes an argument")
    if "as_strided" in op.name():
        raise InexpressibleError("it depends on where its operand lies in memory")

    call = Call(op)
    for argument in op._schema.arguments:
        if argument.name in given:
            value = _argument(given[argument.name], call.operands, symbol)
        elif argument.has_default_value():
            value = _argument(argument.default_value, call.operands, symbol)
        else:
            continue
        call.arguments[argument.name] = (
            {"written": value["tensor"]} if argument.name in written else value
        )
    wholes: dict[Any, int] = {}
    for name, part in parts.items():
        position = call.arguments[name]["written"]
        call.parts[position] = tree_map(lambda size: translate(size, symbol), part)
        if wholes.setdefault(given[name], len(call.operands)) == len(call.operands):
            call.operands.append(given[name])
        call.arguments[name]["written"] = [position, wholes[given[name]]]
    returned = len(op._schema.returns)
    call.picks = {max(returned, 1) + at: returned + n for n, at in enumerate(written.values())}
    return call


def _written_parts(given: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The arguments that are views of a larger tensor, as ``given`` has them. Takes those out."""

    def take(name: str, *keys: str) -> list[Any]:
        items = [given.pop(f"_{name}_{key}") for key in keys]
        return list(fx.map_arg(items, lambda node: node.meta["val"]))

    parts = {}
    for key in [key for key in given if key.endswith("_base_index") and given[key] is not None]:
        name = key[1:].removesuffix("_base_index")
        whole = given["_all_bases"][given[key]].meta["val"]
        shape, strides = list(whole.shape), list(whole.stride())
        given.pop(f"_{name}_alias", None)
        if f"_{name}_slice_dim" in given:
            axis, start, end = take(name, "slice_dim", "slice_start", "slice_end")
            shape[axis] = end - start
            parts[name] = {"shape": shape, "strides": strides, "offset": start * strides[axis]}
        elif f"_{name}_size" in given:
            shape, strides, offset = take(name, "size", "stride", "storage_offset")
            offset -= whole.storage_offset()
            parts[name] = {"shape": list(shape), "strides": list(strides), "offset": offset}
    return parts


def _written_arguments(op: Any, given: dict[str, Any], parts: Collection[str]) -> dict[str, int]:
    """By name, where each one's new value is among all of them. Puts each into ``given``."""
    if not isinstance(op, OpOverload) or any(str(r.type) != "Tensor" for r in op._schema.returns):
        raise InexpressibleError("it writes an argument, and returns more than tensors")
    names = [a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]
    bases = given.pop("_all_bases", None)
    places = {name: at for at, name in enumerate(names)}
    if bases is not None:
        places = {name: given.pop(f"_{name}_base_index", None) for name in names}
        given |= {name: None if at is None else bases[at] for name, at in places.items()}
    written = {name: at for name, at in places.items() if given.get(name) is not None}
    tensors = [given[name] for name in written]
    known = {argument.name for argument in op._schema.arguments}
    is_plain = known.issuperset(given) and all(isinstance(t, fx.Node) for t in tensors)
    if not is_plain or any(tensors.count(given[name]) > 1 for name in written if name not in parts):
        raise InexpressibleError("it writes a list, or one tensor twice")
    return written


def _real(value: float) -> Json:
    return value if math.isfinite(value) else str(value)


def _argument(value: Any, operands: list[fx.Node], symbol: Callable[[Any], Json]) -> Json:
    if isinstance(value, fx.Node):
        if isinstance(value.meta.get("val"), Tensor):
            operands.append(value)
            return {"tensor": len(operands) - 1}
        if not isinstance(value.meta.get("val"), (*SYMBOLIC, int, float)):
            raise InexpressibleError("an argument is neither a tensor nor a number")
        value = value.meta["val"]
    if isinstance(value, torch.SymInt):
        return {"size": translate(value, symbol)}
    if isinstance(value, torch.SymFloat) and expression(value).is_Number:
        value = float(expression(value))
    if (
        value is None
        or isinstance(value, str)
        or (isinstance(value, int) and -(2**63) <= value < 2**63)
    ):
        return value
    if isinstance(value, float):
        return {"float": _real(value)}
    if isinstance(value, complex):
        return {"complex": [_real(value.real), _real(value.imag)]}
    if isinstance(value, list | tuple):
        return [_argument(item, operands, symbol) for item in value]
    if isinstance(value, torch.device):
        return {"device": value.type}  # Each step runs with the graph's GPU current.
    if isinstance(value, torch.memory_format) or value is torch.strided:
        return {type(value).__name__: torch_name(value)}
    if isinstance(value, torch.dtype) and torch_name(value) in DTYPES:
        return {"dtype": torch_name(value)}
    raise InexpressibleError(f"it takes {value}, which is known only as the graph runs")
