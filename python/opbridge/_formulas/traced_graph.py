"""Compiles the graph that a function's trace gave, and says how a call finds its arguments."""

import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from opbridge._compiler.calls import draws_at_random
from opbridge._compiler.effects import has_effect
from opbridge._compiler.importer import Importer
from opbridge._compiler.roles import Role, Roles
from opbridge._formulas.derivatives import Tensors
from opbridge._formulas.floats import FloatInputs
from opbridge._formulas.partition import steps_for, values_to_keep
from opbridge._formulas.symbols import Symbols
from opbridge._formulas.trace import FLOAT32, FLOAT64, INT, TENSOR, Tokens, Trace


def _must_run(node: fx.Node) -> bool:
    """A draw that nothing reads still moves the generator for the next one."""
    return has_effect(node) or draws_at_random(node) or node.is_impure()


class TracedGraph:
    def __init__(
        self, name: str, module: fx.GraphModule, symbols: Symbols, tensors: Tensors
    ) -> None:
        self._name, self._module, self._symbols, self._count = name, module, symbols, len(tensors)
        self._graph = graph = module.graph
        #: Of the tensors, and then of the scalars.
        self._positions = {x: at for at, x in enumerate(graph.find_nodes(op="placeholder"))}
        gpus = (x.device for x in tensors if x is not None and x.is_cuda)
        self._floats = FloatInputs(graph, symbols, next(gpus, torch.device("cpu"))).tokens
        graph.eliminate_dead_code(_must_run)
        self._roles = Roles(graph)
        self._outputs: Any = graph.output_node().args[0]

    def is_native(self) -> bool:
        read = [x for x in self._graph.nodes if x.op in ("placeholder", "get_attr") and x.users]
        ends = [x for x in (*read, *self._outputs) if x and isinstance(x.meta.get("val"), Tensor)]
        return not self._roles.reasons and all(map(self._roles.is_expressible, ends))

    def whole(self, writes: Sequence[int]) -> Trace:
        """The last outputs are new values for the tensors at ``writes``."""
        importer, placeholders = self._import(self._roles), list(self._positions)
        written = [importer.position_of(placeholders[at]) for at in writes]
        importer.set_writes(written, bumps_versions=False)
        return self._compile(importer, self._outputs, len(writes), {}, self._symbols.conditions())

    def both_passes(self, count: int) -> tuple[Trace, Trace]:
        """For ``count`` results, as many seeds, and the gradients.

        The forward gives the results and what it keeps. The backward takes the tensors, what was
        kept, and the seeds.
        """
        results, seeds, grads = (
            self._outputs[:count],
            self._outputs[count : 2 * count],
            self._outputs[2 * count :],
        )
        ends = [grad for grad in grads if grad is not None]
        after_seeds = set(seeds)
        for node in self._graph.nodes:
            if after_seeds.intersection(node.all_input_nodes):
                after_seeds.add(node)
        effects = [
            node for node in self._graph.nodes if node.op == "call_function" and _must_run(node)
        ]
        forward = steps_for([*results, *(x for x in effects if x not in after_seeds)], self._roles)
        # One step gives all its results, also those that only the backward reads.
        forward |= {
            x
            for node in forward
            for x in node.users
            if x.target is operator.getitem and self._roles[x] is Role.NATIVE
        }
        kept = values_to_keep(forward, ends, self._roles)
        listed = [node for node in self._graph.nodes if node in kept]
        backward = steps_for(
            [*ends, *after_seeds.intersection(effects)], self._roles, {*kept, *seeds}
        )
        others = {node: self._count + at for at, node in enumerate([*listed, *seeds])}
        return (
            self._compile(
                self._import(forward), [*results, *listed], 0, {}, self._symbols.conditions()
            ),
            self._compile(self._import(backward), [*grads, *[None] * len(listed)], 0, others, ()),
        )

    def _import(self, steps: Collection[fx.Node]) -> Importer:
        importer = Importer(self._roles, self._name)
        for node in self._graph.find_nodes(op="get_attr"):
            importer.add_constant(node, getattr(self._module, node.target))
        importer.add_nodes(node for node in self._graph.nodes if node in steps)
        return importer

    def _compile(
        self,
        importer: Importer,
        outputs: Sequence[Any],
        write_count: int,
        others: Mapping[Any, int],
        conditions: Sequence[Tokens],
    ) -> Trace:
        """``others`` has the positions of the operands that are no placeholders."""
        computed = [y for y in outputs if y is not None]
        graph, number = importer.compile(computed), iter(range(len(computed))).__next__
        results = [None if y is None else number() for y in outputs[: len(outputs) - write_count]]
        return Trace(
            conditions, graph, [self._argument(x, others) for x in importer.inputs], results
        )

    def _argument(self, given: Any, others: Mapping[Any, int]) -> tuple[int, Tokens]:
        if given in self._floats:
            return FLOAT32 if given.meta["val"].itemsize == 4 else FLOAT64, self._floats[given]
        if isinstance(given, fx.Node):
            return TENSOR, [others[given] if given in others else self._positions[given]]
        return INT, [self._positions[given.node] - self._count, "scalar"]
