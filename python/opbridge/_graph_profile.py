"""The debug run of a graph."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from opbridge import _native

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


@dataclass(frozen=True, repr=False)
class Profile:
    """Prints as a table."""

    #: In the order of execution. Names may repeat.
    nodes: tuple[NodeProfile, ...]

    @property
    def first_nan(self) -> NodeProfile | None:
        return next((node for node in self.nodes if node.has_nan), None)

    def __repr__(self) -> str:
        total = sum(node.seconds for node in self.nodes)
        first_nan = self.first_nan
        lines = [f"{'time (us)':>12}  {'share':>6}  node"]
        for node in self.nodes:
            share = node.seconds / total if total else 0.0
            mark = "  <- first NaN" if node is first_nan else ""
            lines.append(f"{node.seconds * 1e6:12.2f}  {share:6.1%}  {node.name}{mark}")
        return "\n".join([*lines, f"{total * 1e6:12.2f}  {'':6}  total"])


def profile_graph(graph: _native.Graph, arguments: Sequence[Tensor], keep_values: bool) -> Profile:
    findings: list[tuple[str, bool, tuple[Tensor, ...]]] = []

    def examine(name: str, seconds: float, values: list[Tensor]) -> None:
        has_nan = any(bool(value.isnan().any()) for value in values)
        findings.append((name, has_nan, tuple(values) if keep_values else ()))

    # Looking at values disturbs the caches, so the times come from runs of their own.
    graph.watch(arguments, True, examine)
    times: list[float] = []
    for _ in range(_TIMED_RUNS):
        graph.watch(arguments, False, lambda name, seconds, values: times.append(seconds))
    return Profile(
        tuple(
            NodeProfile(name, statistics.median(times[at :: len(findings)]), has_nan, values)
            for at, (name, has_nan, values) in enumerate(findings)
        )
    )
