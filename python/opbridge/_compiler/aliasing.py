"""Which of a recording's tensors share memory, and what follows from that for its writes."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload

from opbridge import _native
from opbridge._compiler.calls import named_arguments

aten = torch.ops.aten

#: Each gives a view or a copy, as its operand's strides decide.
_VIEW_OR_COPY = (aten.contiguous, aten.reshape, aten.reshape_as, aten.flatten, aten.ravel)


def written_by(node: fx.Node) -> list[fx.Node]:
    """The operands whose elements the call changes."""
    op = node.target
    if not isinstance(op, OpOverload) or torch.Tag.inplace_view in op.tags:
        return []
    written: list[fx.Node] = []
    for argument in op._schema.arguments:
        if argument.alias_info is not None and argument.alias_info.is_write:
            fx.map_arg(named_arguments(node).get(argument.name), written.append)
    return written


@dataclasses.dataclass(frozen=True)
class _Place:
    """The memory that a tensor is in, if each of the ``choices`` on the way there gave a view."""

    root: fx.Node
    choices: frozenset[fx.Node] = frozenset()
    is_detached: bool = False


class Aliasing:
    def __init__(self, graph: fx.Graph) -> None:
        self._nodes = list(graph.nodes)
        self._places: dict[fx.Node, _Place] = {}
        for node in self._nodes:
            self._places[node] = self._place(node)

    def _place(self, node: fx.Node) -> _Place:
        if _is_view_or_copy(node):
            source = self._places[node.all_input_nodes[0]]
            return dataclasses.replace(source, choices=source.choices | {node})
        for given in node.all_input_nodes:
            if storages_of(node) & storages_of(given):
                source = self._places[given]
                detaches = node.target is aten.detach.default
                return dataclasses.replace(source, is_detached=source.is_detached or detaches)
        return _Place(node)

    def written(self) -> set[fx.Node]:
        """The nodes whose memory a call may change."""
        return {self._places[x].root for node in self._nodes for x in written_by(node)}

    def tracked_writes(self, plain: Collection[fx.Node] = ()) -> set[str]:
        """The placeholders, by name, that autograd would see being written.

        Those in ``plain`` have no history, unless a value that has one is written to them.
        """
        with_history = {x for x in self._nodes if x.op == "placeholder" and x not in plain}
        tracked = set()
        for node in self._nodes:
            is_seen = node.meta.get("grad", True) and node.target is not aten.detach.default
            places = [self._places[x] for x in node.all_input_nodes]
            sources = {*node.all_input_nodes, *(x.root for x in places if not x.is_detached)}
            if is_seen and sources & with_history:
                with_history.add(node)
                targets = (self._places[x] for x in written_by(node) if _holds_fractions(x))
                roots = {place.root for place in targets if not place.is_detached}
                with_history |= roots
                tracked |= roots
        return {root.name for root in tracked if root.op == "placeholder"}

    def layouts_that_matter(self) -> dict[fx.Node, bool]:
        """The placeholders whose strides decide the results, and whether their offsets do too."""
        restriding = [node for node in self._nodes if "as_strided" in str(node.target)]
        absolute = [x for x in restriding if named_arguments(x).get("storage_offset") is not None]
        placed = {self._places[node.all_input_nodes[0]].root for node in absolute}
        return {node: node in placed for node in _sources([*restriding, *self._decisive_choices()])}

    def _decisive_choices(self) -> set[fx.Node]:
        """Those between a write and a later read, so that the read sees it only through a view.

        y = x.contiguous();  y.add_(1);  return y      decisive only if the caller holds x
        y = x.contiguous();  x.add_(1);  return y      decisive
        x.add_(1);  y = x.contiguous();  return y      not: the write comes first
        """
        positions = {node: at for at, node in enumerate(self._nodes)}
        last_reads: dict[fx.Node, dict[frozenset[fx.Node], int]] = {}
        for node, at in positions.items():
            for place in map(self._places.__getitem__, node.all_input_nodes):
                last_reads.setdefault(place.root, {})[place.choices] = at
        for root, reads in last_reads.items():
            if root.op == "placeholder":
                reads[frozenset()] = len(positions)
        return {
            choice
            for node, at in positions.items()
            for place in map(self._places.__getitem__, written_by(node))
            for choices, last_read in last_reads[place.root].items()
            for choice in choices ^ place.choices
            if positions[choice] < at < last_read
        }


def refuse_writes_to_shared_state(
    model: str, state: Mapping[fx.Node, Any], written: Collection[fx.Node]
) -> None:
    """``state`` has the model's own tensors by their placeholders, which include ``written``."""
    used = {node.name: x for node, x in state.items() if node.users or node in written}
    refuse_shared_memory(model, used, [node.name for node in written])


def refuse_shared_memory(model: str, named: Mapping[str, Any], written: Collection[str]) -> None:
    """Raises ValueError if a tensor that is written overlaps itself or another."""
    tensors = {name: x for name, x in named.items() if isinstance(x, Tensor)}
    positions = [at for at, name in enumerate(tensors) if name in written]
    _native.refuse_shared_memory(model, list(tensors.values()), positions, list(tensors))


def _is_view_or_copy(node: fx.Node) -> bool:
    packet = getattr(node.target, "overloadpacket", None)
    if packet is aten.to:
        return named_arguments(node).get("memory_format") not in (None, torch.preserve_format)
    return packet in _VIEW_OR_COPY


def _holds_fractions(node: fx.Node) -> bool:
    return bool(node.meta["val"].is_floating_point() or node.meta["val"].is_complex())


def storages_of(node: fx.Node) -> set[int]:
    value = node.meta.get("val")
    values = value if isinstance(value, list | tuple) else [value]
    tensors = (x for x in values if isinstance(x, Tensor) and x.layout == torch.strided)
    return {x.untyped_storage()._cdata for x in tensors}


def _sources(nodes: Iterable[fx.Node]) -> list[fx.Node]:
    """The placeholders for the tensors that these are computed from."""
    pending = list(nodes)
    seen = set(pending)
    while pending:
        fresh = set(pending.pop().all_input_nodes) - seen
        seen |= fresh
        pending += [node for node in fresh if storages_of(node)]
    return [node for node in seen if node.op == "placeholder" and storages_of(node)]
