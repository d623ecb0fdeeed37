"""Takes a recording apart into ATen's simpler ops, and finds out what that assumed of the sizes."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import sympy
import torch
from torch import fx, nn
from torch._C import DispatchKey
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from opbridge._compiler.decompositions import decompositions
from opbridge._compiler.effects import unwrap_effects
from opbridge._compiler.recording import Recording, guards_of, is_literal, shape_env_of
from opbridge._compiler.sizes import expression, find_sources
from opbridge._compiler.written_views import views_as_copies
from opbridge._layouts import empty_with_layout_of

aten = torch.ops.aten


def _decomposed(recording: Recording) -> ExportedProgram:
    table = torch.export.default_decompositions()
    # In pieces, nearest resizing is slower, and computes with floats that depend on the sizes.
    opened = (op for op in table.keys() if "upsample_nearest" not in op.name())  # noqa: SIM118
    composites = {op: table[op] for op in opened if op._can_decompose()}
    formulas = composites | decompositions()
    blocks = [block for node in recording.graph.nodes for block in node.meta.get("autocast", ())]
    casts = torch._C._is_any_autocast_enabled() or any(is_enabled for *_, is_enabled in blocks)
    written = recording.aliasing.written()
    apart = [x for node, x in recording.state.items() if node in written]
    is_offset = any(
        node.meta["val"].storage_offset() != 0 for node in written if node.op == "placeholder"
    )
    with _opened_under_autocast(composites if casts else {}), views_as_copies(is_offset):
        return _decomposed_apart(recording.program, formulas, set(map(id, apart)))


def _decomposed_apart(program: ExportedProgram, formulas: Any, ids: set[int]) -> ExportedProgram:
    """Gives each name of a tensor in ``ids`` memory of its own meanwhile.

    Export fails on a written buffer that has a second name, or that it cannot tell is disjoint from
    another. One whose elements really are read by another name has been refused by now.
    """
    tables = program.state_dict, program.constants
    originals = [{name: x for name, x in table.items() if id(x) in ids} for table in tables]
    for table, found in zip(tables, originals, strict=True):
        table.update({name: _blank_like(x) for name, x in found.items()})
    try:
        result: ExportedProgram = program.run_decompositions(formulas)
    finally:
        for table, found in zip(tables, originals, strict=True):
            table.update(found)
    for table in result.state_dict, result.constants:
        table.update({name: x for found in originals for name, x in found.items() if name in table})
    return result


def _blank_like(x: Any) -> Any:
    blank = empty_with_layout_of(x)
    return nn.Parameter(blank, x.requires_grad) if isinstance(x, nn.Parameter) else blank


@contextlib.contextmanager
def _opened_under_autocast(composites: Mapping[Any, Any]) -> Iterator[None]:
    """Export opens ops such as ``einsum`` where autocast cannot see the matmuls inside them.

    This opens them at the dispatch key where eager mode does.
    """
    keys = DispatchKey.AutogradCPU, DispatchKey.AutogradCUDA
    added = [(op, key) for op in composites for key in keys if key not in op.py_kernels]
    for op, key in added:
        op.py_kernels[key] = composites[op]
        op._dispatch_cache.clear()
    try:
        yield
    finally:
        for op, key in added:
            del op.py_kernels[key]
            op._dispatch_cache.clear()


class Traced:
    """A functional graph of ATen ops, without the assertions that can be made before it runs."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        #: The targets of the constants that are a ``torch.tensor(...)`` in the model's code.
        targets = recording.program.graph_signature.inputs_to_lifted_tensor_constants
        self.literals = {
            targets.get(node.name)
            for node, x in recording.state.items()
            if is_literal(node) and not recording.noticed.holds_in_array(x)
        }
        self.program = _decomposed(recording)
        unwrap_effects(self.program.graph)

        self._sources = find_sources(self.program.graph.find_nodes(op="placeholder"))
        # Lowering compares sizes in passing. Where two differed it took the general way, which is
        # also right when they happen to be equal. The model's own branches are another matter.
        self.conditions = [
            guard
            for at, guard in enumerate(guards_of(self.program))
            if at < len(recording.guards) or not isinstance(guard, sympy.Ne)
        ]
        for size, bounds in self.program.range_constraints.items():
            self.conditions += [sympy.Ge(size, bounds.lower)] if bounds.lower > 2 else []
            self.conditions += [sympy.Le(size, bounds.upper)] if bounds.upper.is_Integer else []
        self._take_assertions()
        #: The symbols that were taken to be 2 or more, each with the least that the user allows.
        self.long_sizes = {
            size: self._least_allowed(size)
            for size, source in self._sources.items()
            if source.reading[:1] in ((), ("size",))
            and shape_env_of(self.program).var_to_range[size].lower >= 2
        }

    def example_length(self, size: Any) -> int:
        source = self._sources[size]
        value = source.node.meta["val"]
        return int((value.size(source.reading[1]) if source.reading else value).node.hint)

    def _least_allowed(self, size: Any) -> int:
        """``Dim.AUTO`` and ``Dim.DYNAMIC`` report a range from 2, whatever their ``min`` is."""
        bounds = self.program.range_constraints.get(size)
        if bounds is not None and bounds.lower < 2:
            return int(bounds.lower)
        dims = pytree.tree_leaves(self.recording.example.dynamic_shapes)
        return min((dim.min or 0 for dim in dims if hasattr(dim, "min")), default=0)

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
                    self.conditions.append(condition)
                    graph.erase_node(node)

    def assumptions(self) -> Iterator[Any]:
        """The conditions that the inputs alone decide."""
        for condition in dict.fromkeys(self.conditions):
            if condition is not sympy.true and condition.free_symbols <= self._sources.keys():
                yield condition

    def describe(self, term: Any, names: Mapping[fx.Node, str]) -> str:
        """A size or a condition, in terms of the inputs' ``names``."""
        text = str(term)
        for symbol in sorted(term.free_symbols, key=lambda s: -len(s.name)):
            source = self._sources[symbol]
            if source.reading[:1] == ("size",) and (source.scale, source.shift) == (1, 0):
                text = text.replace(symbol.name, f"{names[source.node]}.shape[{source.reading[1]}]")
        return text
