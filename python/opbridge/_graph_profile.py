"""The debug run of a graph."""

import collections
import itertools
import json
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from opbridge import _native
from opbridge._library import StrPath

#: Enough that most come after the executor has settled which nodes to run on one thread.
_TIMED_RUNS = 15


@dataclass(frozen=True)
class NodeProfile:
    name: str
    #: The median of several warm runs.
    seconds: float
    has_nan: bool
    #: Copies of what the node wrote, if they were asked for.
    values: tuple[Tensor, ...]
    #: What kind of work it is, such as ``aten::cumsum`` or ``fused: mul, add``.
    op: str
    #: For each of the model's calls that it stands for, the path of the module that made it.
    modules: tuple[str, ...]


def _table(heading: str, rows: Iterable[tuple[str, float]], total: float) -> str:
    lines = [f"{'time (us)':>12}  {'share':>6}  {heading}"]
    for label, seconds in rows:
        lines.append(f"{seconds * 1e6:12.2f}  {seconds / total if total else 0.0:6.1%}  {label}")
    return "\n".join([*lines, f"{total * 1e6:12.2f}  {'':6}  total"])


class Totals(dict[str, float]):
    """Seconds by name, slowest first. Prints as a table."""

    def __init__(self, heading: str, parts: Iterable[tuple[str, float]], total: float) -> None:
        sums: dict[str, float] = collections.defaultdict(float)
        for name, seconds in parts:
            sums[name] += seconds
        super().__init__(sorted(sums.items(), key=lambda item: -item[1]))
        self._heading, self._total = heading, total

    def __repr__(self) -> str:
        rows = ((name or "(the model)", seconds) for name, seconds in self.items())
        return _table(self._heading, rows, self._total)


@dataclass(frozen=True, repr=False)
class Profile:
    """Prints as a table."""

    #: In the order of execution. Names may repeat.
    nodes: tuple[NodeProfile, ...]

    @property
    def first_nan(self) -> NodeProfile | None:
        return next((node for node in self.nodes if node.has_nan), None)

    @property
    def seconds(self) -> float:
        return sum(node.seconds for node in self.nodes)

    def by_op(self) -> Totals:
        return Totals("op", ((node.op, node.seconds) for node in self.nodes), self.seconds)

    def by_module(self) -> Totals:
        """By paths as ``named_modules`` gives them. A module's time includes its children's.

        A node that stands for calls of several modules shares its time evenly among those calls.
        """
        parts = (
            (outer, node.seconds / max(len(node.modules), 1))
            for node in self.nodes
            for path in node.modules or [""]
            for outer in _with_parents(path)
        )
        return Totals("module", parts, self.seconds)

    def export_chrome_trace(self, path: StrPath) -> None:
        """Write the nodes end to end, for Perfetto or chrome://tracing."""
        starts = itertools.accumulate((node.seconds for node in self.nodes), initial=0.0)
        events = list(map(_event, self.nodes, starts))
        _native.replace_file(bytes(Path(path)), json.dumps({"traceEvents": events}).encode())

    def __repr__(self) -> str:
        first_nan = self.first_nan
        rows = (
            (node.name + ("  <- first NaN" if node is first_nan else ""), node.seconds)
            for node in self.nodes
        )
        return _table("node", rows, self.seconds)


def _with_parents(path: str) -> Iterator[str]:
    names = path.split(".") if path else []
    return (".".join(names[:count]) for count in range(len(names) + 1))


def _event(node: NodeProfile, start: float) -> Mapping[str, Any]:
    return {
        "name": node.name,
        "cat": "opbridge",
        "ph": "X",
        "pid": 0,
        "tid": 0,
        "ts": start * 1e6,
        "dur": node.seconds * 1e6,
        "args": {"op": node.op, "modules": list(dict.fromkeys(node.modules))},
    }


def profile_graph(graph: _native.Graph, arguments: Sequence[Tensor], keep_values: bool) -> Profile:
    findings: list[tuple[tuple[str, str, list[str]], bool, tuple[Tensor, ...]]] = []

    def examine(label: tuple[str, str, list[str]], seconds: float, values: list[Tensor]) -> None:
        has_nan = any(bool(value.isnan().any()) for value in values)
        findings.append((label, has_nan, tuple(values) if keep_values else ()))

    # Looking at values disturbs the caches, so the times come from runs of their own.
    graph.watch(arguments, True, examine)
    times: list[float] = []
    for _ in range(_TIMED_RUNS):
        graph.watch(arguments, False, lambda label, seconds, values: times.append(seconds))
    medians = (statistics.median(times[at :: len(findings)]) for at in range(len(findings)))
    return Profile(
        tuple(
            NodeProfile(name, seconds, has_nan, values, op, tuple(modules))
            for ((name, op, modules), has_nan, values), seconds in zip(
                findings, medians, strict=True
            )
        )
    )
