"""Traces a function with its sizes and scalars left free, and compiles the graph."""

import concurrent.futures
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import fake_tensor
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils import _pytree as pytree

from opbridge._compiler.calls import draws_at_random, views_as_copies
from opbridge._compiler.decompositions import decompositions
from opbridge._compiler.effects import has_effect, unwrap_effects
from opbridge._compiler.importer import Importer
from opbridge._compiler.recording import quietly
from opbridge._compiler.roles import Roles
from opbridge._compiler.sizes import expression
from opbridge._formulas.dependencies import Dependencies, hook
from opbridge._formulas.derivatives import Function, Tensors
from opbridge._formulas.floats import FloatInputs, with_float_formulas
from opbridge._formulas.symbols import Symbols
from opbridge._formulas.trace import FLOAT, INT, TENSOR, Settings, Tokens, Trace, captured_tensor

_BRANCHES_ON_DATA = (GuardOnDataDependentSymNode, fake_tensor.DataDependentOutputException)
_UNTRACEABLE = (fake_tensor.DynamicOutputShapeException, fake_tensor.UnsupportedOperatorException)

#: PyTorch's tracer has state that is the whole process's.
_lock = threading.Lock()
os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


def trace(
    function: Function,
    settings: Settings,
    dependencies: Dependencies,
    tensors: Tensors,
    scalars: Sequence[Any],
) -> Trace:
    """A new thread has none of the caller's modes, transforms, hooks or autocast."""

    def work() -> Trace:
        with _lock, torch.autograd.set_multithreading_enabled(False), torch.no_grad():
            return _trace_somehow(
                lambda *free: _Tracer(settings, dependencies, tensors, scalars, *free),
                function,
                settings,
            )

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


def _trace_somehow(
    start: Callable[[bool, bool], "_Tracer"], function: Function, settings: Settings
) -> Trace:
    """Some code takes only plain numbers. Its scalars are then fixed, and at last its sizes too."""
    for has_free_sizes, has_free_scalars in (True, True), (True, False), (False, False):
        tracer = start(has_free_sizes, has_free_scalars)
        try:
            with quietly():
                tracer.record(function)
            return tracer.compile()
        except _BRANCHES_ON_DATA as error:
            if settings.is_derived:
                return tracer.without_graph()
            raise RuntimeError(
                f"{settings.name}: its formula branches on a tensor's values, which one trace "
                "cannot follow. Use torch.where, or pass the condition as a bool."
            ) from error
        except _UNTRACEABLE:
            return tracer.without_graph()
        except Exception as error:
            if "convert all Tensors to FakeTensors" in str(error):
                if settings.is_derived:
                    return tracer.without_graph()
                raise captured_tensor(settings.name, "a tensor") from error
            if not has_free_sizes or str(error).startswith(f"{settings.name}: "):
                raise
    raise AssertionError("the last attempt returns or raises")


class _Tracer:
    def __init__(
        self,
        settings: Settings,
        dependencies: Dependencies,
        tensors: Tensors,
        scalars: Sequence[Any],
        has_free_sizes: bool,
        has_free_scalars: bool,
    ) -> None:
        self._settings, self._dependencies = settings, dependencies
        self._symbols = symbols = Symbols()
        self._tensors = [
            symbols.tensor(at, x, has_free_sizes and at not in settings.fixed)
            for at, x in enumerate(tensors)
        ]
        self._scalars = [symbols.scalar(at, x, has_free_scalars) for at, x in enumerate(scalars)]
        self._count = 0
        #: The positions of the tensors that it writes. Their new values follow the results.
        self._writes: list[int] = []

    def record(self, function: Function) -> None:
        def flat(*values: Any) -> list[Tensor | None]:
            results = function(values[: len(self._tensors)], values[len(self._tensors) :])
            self._count = len(results)
            return [
                y if y is None else y.resolve_conj().resolve_neg().contiguous() for y in results
            ]

        self._module = self._make_fx(flat)
        ops = {node.target for node in self._module.graph.nodes if hasattr(node.target, "_schema")}
        for op in ops:
            if public := hook("arguments").public_names.get(op.name()):
                self._dependencies.add_op(public)
        if any(op._schema.is_mutable for op in ops):
            with views_as_copies():
                self._module = self._make_fx(self._functional)
        unwrap_effects(self._module.graph)

    def _make_fx(self, function: Callable[..., Any]) -> fx.GraphModule:
        table = with_float_formulas(decompositions())
        with self._symbols.mode, enable_python_dispatcher():
            module: fx.GraphModule = make_fx(function, table)(*self._tensors, *self._scalars)
        for node in reversed(module.graph.nodes):
            # A call that raised, and whose error the function caught.
            if (
                getattr(node.target, "_schema", None)
                and node.target._schema.returns
                and "val" not in node.meta
                and not node.users
            ):
                module.graph.erase_node(node)
        return module

    def _functional(self, *values: Any) -> list[Any]:
        """``torch.func.functionalize`` loses some writes to views."""
        with FunctionalTensorMode():
            wrapped = pytree.tree_map_only(Tensor, FunctionalTensor.to_functional, values)
            results = fx.Interpreter(self._module).run(*wrapped)
            self._writes = [
                at
                for at, x in enumerate(wrapped)
                if isinstance(x, FunctionalTensor)
                and torch._functionalize_has_data_mutation(x.elem)  # type: ignore[attr-defined]
            ]
            ends = [*results, *(wrapped[at] for at in self._writes)]
            return [y if y is None else y.from_functional() for y in ends]

    def without_graph(self) -> Trace:
        return Trace(self._symbols.conditions())

    def compile(self) -> Trace:
        graph = self._module.graph
        if not self._settings.may_draw and any(map(draws_at_random, graph.nodes)):
            raise RuntimeError(
                f"{self._settings.name}: its formula draws random numbers, which its backward "
                "would draw again. Pass them as a tensor, or declare an rng parameter."
            )
        placeholders = graph.find_nodes(op="placeholder")
        device = max((x.device for x in self._tensors if x is not None), key=lambda each: each.type)
        floats = FloatInputs(graph, self._symbols, device)
        graph.eliminate_dead_code(_must_run)
        roles = Roles(graph)
        outputs: Any = graph.output_node().args[0]
        computed = [y for y in outputs if y is not None]
        read = [x for x in graph.nodes if x.op in ("placeholder", "get_attr") and x.users]
        tensors = [x for x in (*read, *computed) if isinstance(x.meta.get("val"), Tensor)]
        is_empty = any(x is not None and 0 in map(expression, x.shape) for x in self._tensors)
        if is_empty or roles.reasons or not all(map(roles.is_expressible, tensors)):
            return self.without_graph()

        importer = Importer(roles, self._settings.name)
        for node in graph.find_nodes(op="get_attr"):
            importer.add_constant(node, getattr(self._module, node.target))
        importer.add_nodes(graph.nodes)
        written = [importer.position_of(placeholders[at]) for at in self._writes]
        importer.set_writes(written, bumps_versions=False)
        compiled = importer.compile(computed)

        def argument(given: Any) -> tuple[int, Tokens]:
            if given in floats.tokens:
                return FLOAT, floats.tokens[given]
            if isinstance(given, fx.Node):
                return TENSOR, [placeholders.index(given)]
            return INT, [placeholders.index(given.node) - len(self._tensors), "scalar"]

        positions = iter(range(len(computed)))
        results = [None if y is None else next(positions) for y in outputs[: self._count]]
        return Trace(
            self._symbols.conditions(), compiled, list(map(argument, importer.inputs)), results
        )


def _must_run(node: fx.Node) -> bool:
    """A draw that nothing reads still moves the generator for the next one."""
    return has_effect(node) or draws_at_random(node) or node.is_impure()
