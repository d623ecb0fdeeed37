"""Runs ``torch.export``, and finds out what it assumed."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import sympy
import torch
from torch import Tensor, fx, nn
from torch._guards import detect_fake_mode
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from opbridge._compiler.decompositions import decompositions
from opbridge._compiler.sizes import expression, find_sources

aten = torch.ops.aten


class Traced:
    """A functional graph of ATen ops, without the assertions that can be made before it runs."""

    def __init__(self, model: nn.Module, arguments: inspect.BoundArguments, shapes: Any) -> None:
        # Copies are dense, and tracing cannot take two of them for one tensor.
        given = (arguments.args, arguments.kwargs)
        args, kwargs = pytree.tree_map_only(Tensor, lambda x: x.detach().clone(), given)
        table = torch.export.default_decompositions()
        composites = {op: table[op] for op in table.keys() if op._can_decompose()}  # noqa: SIM118
        with torch.no_grad():
            first = torch.export.export(model, args, kwargs, dynamic_shapes=shapes)
            own_guards = len(_guards(first))
            #: The targets of the constants that are a ``torch.tensor(...)`` in the model's code.
            self.literals = set(_literals(first))
            self.program = first.run_decompositions(composites | decompositions())

        self._sources = find_sources(self.program.graph.find_nodes(op="placeholder"))
        # Lowering compares sizes in passing. Where two differed it took the general way, which is
        # also right when they happen to be equal. The model's own branches are another matter.
        self._conditions = [
            guard
            for at, guard in enumerate(_guards(self.program))
            if at < own_guards or not isinstance(guard, sympy.Ne)
        ]
        for size, bounds in self.program.range_constraints.items():
            # As in torch.export, the 2 that tracing assumes of every size is not enforced.
            self._conditions += [sympy.Ge(size, bounds.lower)] if bounds.lower > 2 else []
            self._conditions += [sympy.Le(size, bounds.upper)] if bounds.upper.is_Integer else []
        self._take_assertions()

    def _take_assertions(self) -> None:
        graph = self.program.graph
        for node in list(graph.nodes):
            if node.target is aten._assert_tensor_metadata.default:
                graph.erase_node(node)
            elif node.target is aten._assert_scalar.default:
                subject = node.args[0]
                condition = expression(
                    subject.meta["val"] if isinstance(subject, fx.Node) else subject
                )
                if condition.free_symbols <= self._sources.keys():
                    self._conditions.append(condition)
                    graph.erase_node(node)

    def assumptions(self, names: Mapping[fx.Node, str]) -> Iterator[tuple[Any, str]]:
        """Each condition on the inputs, and its text in terms of their ``names``."""
        readable = {
            symbol: f"{names[source.node]}.shape[{source.reading[1]}]"
            for symbol, source in self._sources.items()
            if source.reading[:1] == ("size",) and (source.scale, source.shift) == (1, 0)
        }
        for condition in dict.fromkeys(self._conditions):
            if condition is not sympy.true and condition.free_symbols <= self._sources.keys():
                text = str(condition)
                for symbol in sorted(condition.free_symbols, key=lambda s: -len(s.name)):
                    text = text.replace(symbol.name, readable.get(symbol, symbol.name))
                yield condition, text


def _guards(program: ExportedProgram) -> list[Any]:
    placeholders = program.graph.find_nodes(op="placeholder")
    mode = detect_fake_mode([node.meta.get("val") for node in placeholders])
    if mode is None or mode.shape_env is None:
        return []
    return [mode.shape_env.replace(guard.expr) for guard in mode.shape_env.guards]


def _literals(program: ExportedProgram) -> Iterator[str]:
    targets = program.graph_signature.inputs_to_lifted_tensor_constants
    for node in program.graph.find_nodes(op="placeholder"):
        is_fresh = all(user.target is aten.lift_fresh_copy.default for user in node.users)
        if node.name in targets and is_fresh:
            yield targets[node.name]
