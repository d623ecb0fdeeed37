"""Axes that vary, at lengths 0 and 1.

PyTorch traces such an axis as if it were always 2 or more, and leaves no note of where that decided
something. So the model is traced again for the short cases. Where it makes the same calls on the
same shapes, the main graph serves. Where it does not, that trace becomes an alternative graph.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from opbridge._compiler.behaviour import behave_alike, symbols_in_common
from opbridge._compiler.recording import Example, Recorder, Recording, quietly
from opbridge._compiler.sizes import Json, compare, difference, expression, translate
from opbridge._compiler.tracing import Traced

aten = torch.ops.aten

MOST_CASES = 20
#: Each picks a kernel that cannot take an empty tensor, unless it is given one.
_CHOOSE_BY_EMPTINESS = (aten.scaled_dot_product_attention,)

#: The value of each symbol that is short. The others are 2 or more.
Case = dict[Any, int]
Symbol = Callable[[Any], Json]


@dataclasses.dataclass
class SmallSizes:
    """What is known of a trace's short cases. At first, that the graph serves none."""

    traced: Traced
    #: Each with the conditions under which the graph serves it.
    served: list[tuple[Case, list[Any]]] = dataclasses.field(default_factory=list)
    #: Each with the reason.
    refused: list[tuple[Case, str]] = dataclasses.field(default_factory=list)

    def explore(
        self, recorder: Recorder, may_serve: bool, add_alternative: Callable[[Recording], None]
    ) -> None:
        """``add_alternative`` gets each trace that differs, and raises if it cannot use it."""
        main = self.traced.recording
        for case in itertools.islice(self._cases(), MOST_CASES):
            if any(
                failed.items() <= case.items() and 0 in failed.values()
                for failed, _ in self.refused
            ):
                continue
            try:
                with quietly():
                    other = recorder.record(_shortened(recorder, main, case))
                    if may_serve and self._serves(case, other):
                        self.served.append((case, self._conditions(case, other)))
                    else:
                        add_alternative(other)
            except Exception as error:
                self.refused.append((case, str(error).strip().partition("\n")[0].rstrip(".")))

    def checks(self, symbol: Symbol, describe: Callable[[Any], str]) -> Iterator[tuple[Json, str]]:
        for case, reason in self.refused:
            lengths = " and ".join(f"{describe(size)} == {n}" for size, n in case.items())
            text = f"other sizes than {lengths}, where tracing failed ({reason})"
            yield difference(1, self._is_case(case, symbol)), text
        if self.traced.long_sizes:
            cases = [
                ["min", self._is_case(case, symbol), *(translate(x, symbol) for x in conditions)]
                for case, conditions in [({}, []), *self.served]
            ]
            text = " and ".join(f"{describe(size)} >= 2" for size in self.traced.long_sizes)
            yield ["max", *cases], text + (", and for some shorter cases" if self.served else "")

    def _is_case(self, case: Case, symbol: Symbol) -> Json:
        # Not in sympy's terms: it takes every size to be positive.
        tests = (
            compare("==" if size in case else ">=", symbol(size), case.get(size, 2))
            for size in self.traced.long_sizes
        )
        return ["min", *tests]

    def _cases(self) -> Iterator[Case]:
        """The likeliest come first: axes that are equally long in the example tend to stay so."""
        # An axis that must be longer than 2 anyway, as under strided layers, has no short cases.
        least = self.traced.long_sizes
        free = [
            x for x in least if least[x] < 2 and not all(self._excludes({x: n}) for n in (1, 2))
        ]
        equals: dict[int, list[Any]] = {}
        for size in free:
            equals.setdefault(self.traced.example_length(size), []).append(size)
        seen = []
        for case in itertools.chain(
            _cases_of(list(equals.values())), _cases_of([[x] for x in free])
        ):
            if case not in seen and all(least[size] <= n for size, n in case.items()):
                seen.append(case)
                yield case

    def _excludes(self, case: Case) -> bool:
        try:
            return any(x.xreplace(_exact(case)) == sympy.false for x in self.traced.conditions)
        except ZeroDivisionError:
            return True

    def _serves(self, case: Case, other: Recording) -> bool:
        if self._excludes(case) or any(map(_needs_own_pieces, other.graph.nodes)):
            return False
        return behave_alike(self.traced.recording, other, _exact(case))

    def _conditions(self, case: Case, other: Recording) -> list[Any]:
        common = symbols_in_common(self.traced.recording, other, _exact(case))
        conditions = [x.xreplace(common) for x in other.guards if x.free_symbols <= common.keys()]
        for condition in conditions:
            translate(condition, lambda _: 0)
        return conditions


def _cases_of(groups: Sequence[Sequence[Any]]) -> Iterator[Case]:
    """Some groups of symbols have length 1, and at most one has length 0. Few groups come first."""
    for count in range(1, len(groups) + 1):
        for chosen in itertools.combinations(groups, count):
            ones = {size: 1 for group in chosen for size in group}
            yield ones
            yield from (ones | dict.fromkeys(group, 0) for group in chosen)


def _exact(case: Case) -> dict[Any, Any]:
    return {size: sympy.Integer(length) for size, length in case.items()}


def _needs_own_pieces(node: fx.Node) -> bool:
    """Whether PyTorch would take this call on nothing apart otherwise, as for a sum of no rows."""

    def are_empty(nodes: Sequence[fx.Node]) -> list[bool]:
        values = pytree.tree_leaves([each.meta.get("val") for each in nodes])
        return [any(expression(n) == 0 for n in x.shape) for x in values if isinstance(x, Tensor)]

    packet = getattr(node.target, "overloadpacket", None)
    if packet is aten.cat or not any(are_empty(node.all_input_nodes)):  # A cat stays whole.
        return False
    return packet in _CHOOSE_BY_EMPTINESS or not all(are_empty([node]))


def _shortened(recorder: Recorder, main: Recording, case: Case) -> Example:
    """The example, cut down to the case. Its other sizes vary as before."""

    def resized(given: int, traced: Any, growth: int) -> int:
        size = expression(traced).xreplace(_exact(case))
        return int(size) if size.is_Integer else given + growth

    def resize(leaf: Any, node: fx.Node, growth: int) -> Any:
        traced: Any = node.meta.get("val")
        if isinstance(traced, torch.SymInt):
            return resized(leaf, traced, growth)
        if not isinstance(leaf, Tensor):
            return leaf
        shape = [resized(*pair, growth) for pair in zip(leaf.shape, traced.shape, strict=True)]
        if growth or 0 in shape:
            return leaf.new_empty(shape, device="meta" if growth else None)
        return leaf[tuple(map(slice, shape))].clone()

    leaves, spec = pytree.tree_flatten(main.example.arguments)
    short, longer = (
        spec.unflatten(resize(*pair, growth) for pair in zip(leaves, main.inputs, strict=True))
        for growth in (0, 1)
    )
    # This finds the sizes that vary by comparing two examples.
    examples = torch.export.AdditionalInputs()
    examples.add(*longer)
    return Example(short, examples.dynamic_shapes(recorder.model, *short))
