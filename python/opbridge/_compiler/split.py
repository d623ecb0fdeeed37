"""Replaces each run of native nodes in an FX graph by one compiled graph."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from opbridge._compiler.importer import Importer
from opbridge._compiler.roles import Role, Roles, view_offset
from opbridge._compiler.sizes import Source, expression
from opbridge._compiler.writes import find_writes
from opbridge._graph import GraphModule


def number_as_tensor(number: int) -> Tensor:
    """The form in which a compiled graph takes a size that no input has."""
    return torch.empty(max(number, 0), max(-number, 0), 0, dtype=torch.uint8, device="cpu")


class _Splitter:
    def __init__(self, module: fx.GraphModule, roles: Roles, name: str) -> None:
        self._module, self._roles, self._name = module, roles, name
        self._graph = fx.Graph()
        self._copies: dict[fx.Node, Any] = {}
        self._attributes: dict[str, Any] = {}
        self._runs: list[list[fx.Node]] = [[]]
        self._run_of: dict[fx.Node, int] = {}
        for node in module.graph.nodes:
            if roles[node] is Role.NATIVE:
                self._run_of[node] = len(self._runs) - 1
                self._runs[-1].append(node)
            elif self._ends_a_run(node) and self._runs[-1]:
                self._runs.append([])
        self._writes = self._in_place(find_writes(module.graph, roles))
        self._wanted = self._find_wanted()

    def split(self) -> fx.GraphModule:
        runs = iter(self._runs)
        is_pending = False
        for node in self._module.graph.nodes:
            is_pending |= self._roles[node] is Role.NATIVE
            if is_pending and self._ends_a_run(node):
                self._call_compiled(next(runs))
                is_pending = False
            if self._roles[node] is Role.FOREIGN and node not in self._writes:
                self._copy(node)
        return fx.GraphModule(self._attributes, self._graph)

    def _ends_a_run(self, node: fx.Node) -> bool:
        return self._roles[node] is Role.FOREIGN and node.op != "get_attr"

    def _run_making(self, write: fx.Node) -> int:
        return self._run_of[self._roles.root(write.all_input_nodes[1])]

    def _in_place(self, writes: Mapping[fx.Node, fx.Node]) -> dict[fx.Node, fx.Node]:
        """Those whose old value nothing reads after the run that makes the new one."""
        last_run: dict[fx.Node, float] = {}
        run = -1
        for node, role in self._roles.items():
            run = self._run_of.get(node, run)
            if role not in (Role.NATIVE, Role.FOREIGN):
                continue
            for given in node.all_input_nodes[1 if node in writes else 0 :]:
                last_run[self._roles.root(given)] = run if role is Role.NATIVE else run + 0.5
        return {
            write: target
            for write, target in writes.items()
            if last_run.get(target, -1) <= self._run_making(write)
        }

    def _find_wanted(self) -> dict[fx.Node, set[fx.Node]]:
        """For each root, the views of it (itself included) that are read outside its run."""
        wanted: dict[fx.Node, set[fx.Node]] = {}
        foreign = (node for node, role in self._roles.items() if role is Role.FOREIGN)
        readers = [node for node in foreign if node not in self._writes]
        seen = set(readers)
        while readers:
            reader = readers.pop()
            for node in reader.all_input_nodes:
                if self._roles[reader] is not Role.VIEW:
                    wanted.setdefault(self._roles.root(node), set()).add(node)
                if self._roles[node] in (Role.VIEW, Role.NUMBER) and node not in seen:
                    seen.add(node)
                    readers.append(node)
        for reader, run in self._run_of.items():
            for root in map(self._roles.root, reader.all_input_nodes):
                if self._run_of.get(root, run) != run:
                    wanted.setdefault(root, set()).add(root)
        return wanted

    def _outputs(self, run: Iterable[fx.Node]) -> list[fx.Node]:
        outputs = []
        for root in (node for node in run if node in self._wanted):
            view, *others = self._wanted[root]
            if root.meta.get("val") is None:
                self._copies[root] = None
            else:
                outputs.append(view if not others and _covers(view, root) else root)
        return outputs

    def _call_compiled(self, run: list[fx.Node]) -> None:
        importer = Importer(self._roles, self._name, self._roles.cuda_graph)
        importer.add_nodes(run)
        outputs = self._outputs(run)
        name = f"compiled_{len(self._attributes)}"
        writes = [each for each in self._writes if self._run_making(each) == self._run_of[run[0]]]
        # AOTAutograd bumps the versions of those that autograd should see change.
        positions = [importer.position_of(self._writes[each]) for each in writes]
        importer.set_writes(positions, bumps_versions=False)
        values = [each.all_input_nodes[1] for each in writes]
        self._attributes[name] = GraphModule(importer.compile([*outputs, *values]), [])
        call = self._graph.call_module(name, tuple(map(self._input, importer.inputs)))
        for at, node in enumerate(outputs):
            self._copies[node] = call if len(outputs) == 1 else fx.Proxy(call)[at].node  # type: ignore[index]

    def _input(self, given: fx.Node | Source) -> Any:
        if isinstance(given, fx.Node):
            return self._copy(given)
        number = self._copy(given.node)
        if given.reading:
            number = self._graph.call_method(given.reading[0], (number, *given.reading[1:]))
        return self._graph.call_function(number_as_tensor, (number,))

    def _copy(self, node: fx.Node) -> Any:
        if node not in self._copies:
            self._copies[node] = self._graph.node_copy(node, self._copy)
            if node.op in ("get_attr", "call_module"):
                path = str(node.target)
                self._attributes[path] = fx.graph_module._get_attr(self._module, path)
        return self._copies[node]


def _covers(view: fx.Node, root: fx.Node) -> bool:
    part, whole = view.meta["val"], root.meta["val"]
    if not isinstance(part, Tensor) or part.dtype != whole.dtype or view_offset(part, whole) != 0:
        return False
    sizes = [math.prod(map(expression, tensor.shape)) for tensor in (part, whole)]
    return sizes[0] == sizes[1] and 0 not in map(expression, part.stride())


def split(module: fx.GraphModule, roles: Roles, name: str) -> fx.GraphModule:
    """A module with the same inputs and outputs. The compiled graphs are among its children."""
    return _Splitter(module, roles, name).split()
