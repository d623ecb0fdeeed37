"""Writes FX nodes in the graph format, and hands them to the compiler."""

import contextlib
import itertools
import json
import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import _disable_current_modes

from opbridge import _native
from opbridge._compiler.calls import module_path, read_call, torch_name
from opbridge._compiler.constants import Constants
from opbridge._compiler.effects import has_effect
from opbridge._compiler.roles import Role, Roles, view_offset
from opbridge._compiler.sizes import Json, Source, difference, plain_step, translate

_dump_numbers = itertools.count()


class Importer:
    """One graph. A tensor that it reads but was not told of becomes an input."""

    def __init__(
        self, roles: Roles, name: str, cuda_graph: bool = False, constants: Constants | None = None
    ) -> None:
        self._roles, self._cuda_graph = roles, cuda_graph
        #: What each input stands for. A Source is a number ``n``, and is passed as a tensor of
        #: shape ``(max(n, 0), max(-n, 0), 0)``.
        self.inputs: list[fx.Node | Source] = []
        self._ids: dict[fx.Node, int] = {}
        self._constants = constants or Constants()
        skipped = os.environ.get("OPBRIDGE_SKIP_PASSES", "").replace(",", " ").split()
        self._graph: dict[str, Any] = {
            "version": 4,
            "name": name,
            "device": roles.device.type,
            "default_float": torch_name(roles.default_dtype),
            "skipped": skipped,
        } | {key: [] for key in ("values", "inputs", "weights", "nodes", "outputs", "checks")}

    def add_inputs(self, names: Mapping[fx.Node, str]) -> None:
        # All are listed first, since their sizes may be given in terms of each other.
        for node, name in names.items():
            self.inputs.append(node)
            self._graph["inputs"].append([name, self._reserve(node)])
        for node in names:
            self._describe(node)

    def add_weight(self, node: fx.Node, name: str) -> None:
        self._graph["weights"].append([name, self._define(node)])

    def add_constant(self, node: fx.Node, tensor: Tensor) -> None:
        self._define(node, constant=self._constants.number(tensor))

    def add_check(self, condition: Json, text: str) -> None:
        self._graph["checks"].append([condition, text])

    def add_nodes(self, nodes: Iterable[fx.Node]) -> None:
        for node in nodes:
            if self._roles[node] is Role.NATIVE and node.target is not operator.getitem:
                self._add_call(node)

    def set_writes(self, positions: Sequence[int], bumps_versions: bool = True) -> None:
        """The last outputs are new values for the inputs or weights at these positions."""
        self._graph |= {"writes": positions, "bumps_versions": bumps_versions}

    def set_accuracy(self, report: str) -> None:
        self._graph["accuracy"] = report

    def position_of(self, node: fx.Node) -> int:
        """Among the inputs, which it is made one of."""
        self._value(node)
        return self.inputs.index(node)

    def describe(self, outputs: Iterable[fx.Node]) -> dict[str, Any]:
        return self._graph | {"outputs": list(map(self._value, outputs))}

    def compile(
        self, outputs: Iterable[fx.Node], convention: str = "", alternatives: Sequence[Json] = ()
    ) -> _native.Graph:
        described = self.describe(outputs) | {
            "convention": convention,
            "alternatives": alternatives,
        }
        text, dump = json.dumps(described), _dumper()
        # Folding runs real ops, which a tracer that is still active must not see.
        device = self._roles.device
        on_gpu = torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
        with _disable_current_modes(), on_gpu:
            graph = _native.compile_graph(text, self._constants.listed, dump)
        if dump:
            dump("explain", graph.explain().decode())
        return graph.with_cuda_graphs() if self._cuda_graph else graph

    def _add_call(self, node: fx.Node) -> None:
        call = read_call(node, self.symbol)
        operands = list(map(self._value, call.operands))
        for position, part in call.parts.items():
            operands[position] = self._add_part(operands[position], part)
        if "precision" in node.meta:
            self._add_precision(call.arguments, operands, *node.meta["precision"])
        results: dict[int, int] = {}
        if isinstance(node.meta.get("val"), Tensor):
            results[0] = self._define(node)
        for user in node.users:
            if user.target is operator.getitem and isinstance(user.meta.get("val"), Tensor):
                item: Any = user.args[1]
                item %= len(node.meta["val"])
                pick = call.picks.get(item, item)
                if pick not in results:
                    results[pick] = self._define(user)
                self._ids[user] = results[pick]
        self._graph["nodes"].append(
            {
                "name": node.name,
                "module": module_path(node),
                "op": call.op.name(),
                "pure": call.is_pure and not has_effect(node),
                "operands": operands,
                "arguments": call.arguments,
                "results": list(results.items()),
            }
        )

    def _add_precision(
        self, arguments: dict[str, Json], operands: list[int], dtype: torch.dtype, scales: Any
    ) -> None:
        arguments["precision"] = {"dtype": torch_name(dtype)}
        if scales is not None:
            arguments["channel_scales"] = {"tensor": len(operands)}
            operands.append(self._value(scales))

    def _add_part(self, whole: int, part: Mapping[str, Json]) -> int:
        """A view of the value ``whole``. The part's offset counts from that value's start."""
        values = self._graph["values"]
        offset = ["+", values[whole].get("offset", 0), part["offset"]]
        values.append({**part, "dtype": values[whole]["dtype"], "base": whole, "offset": offset})
        return len(values) - 1

    def _value(self, node: fx.Node) -> int:
        root = self._roles.root(node)
        if root not in self._ids:
            self.add_inputs({root: root.name})
        if node not in self._ids:
            offset = translate(view_offset(node.meta["val"], root.meta["val"]), self.symbol)
            self._define(node, base=self._ids[root], offset=offset)
        return self._ids[node]

    def _define(self, node: fx.Node, **facts: Json) -> int:
        self._reserve(node)
        self._describe(node, **facts)
        return self._ids[node]

    def _reserve(self, node: fx.Node) -> int:
        self._ids[node] = len(self._graph["values"])
        self._graph["values"].append(None)
        return self._ids[node]

    def _describe(self, node: fx.Node, **facts: Json) -> None:
        tensor, root = node.meta["val"], self._roles.root(node).meta["val"]
        strides = (plain_step(step, tensor, root) for step in tensor.stride())
        self._graph["values"][self._ids[node]] = facts | {
            "dtype": torch_name(tensor.dtype),
            "shape": [translate(size, self.symbol) for size in tensor.shape],
            "strides": [translate(step, self.symbol) for step in strides],
        }

    def symbol(self, symbol: Any) -> Json:
        """In terms of the inputs' extents."""
        source = self._roles.sources[symbol]
        if source.reading[:1] == ("size",) and self._roles.is_expressible(source.node):
            self._value(source.node)
            value = ["extent", self.inputs.index(source.node), source.reading[1]]
        else:
            if source not in self.inputs:
                self._add_number(source, str(symbol))
            position = self.inputs.index(source)
            value = difference(["extent", position, 0], ["extent", position, 1])
        value = ["+", value, -source.shift]
        return value if source.scale == 1 else ["//", value, source.scale]

    def _add_number(self, source: Source, name: str) -> None:
        shape = [["extent", len(self.inputs), 0], ["extent", len(self.inputs), 1], 0]
        self.inputs.append(source)
        place = ["cpu"] if self._roles.device.type == "cuda" else []
        self._graph["inputs"].append([name, len(self._graph["values"]), *place])
        self._graph["values"].append({"dtype": "uint8", "shape": shape, "strides": [1, 1, 1]})


def _dumper() -> Callable[[str, str], None] | None:
    folder = os.environ.get("OPBRIDGE_DUMP_DIR")
    if not folder:
        return None
    prefix, steps = f"{os.getpid()}-{next(_dump_numbers):03}", itertools.count()
    Path(folder).mkdir(parents=True, exist_ok=True)

    def dump(name: str, text: str) -> None:
        Path(folder, f"{prefix}-{next(steps):02}-{name}.txt").write_text(text, encoding="utf-8")

    return dump
