"""Traces a function with its sizes and scalars left free."""

import concurrent.futures
import dataclasses
import functools
import os
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload
from torch._subclasses import fake_tensor
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils import _pytree as pytree

from opbridge._compiler.calls import draws_at_random
from opbridge._compiler.decompositions import decompositions
from opbridge._compiler.effects import unwrap_effects
from opbridge._compiler.recording import quietly
from opbridge._compiler.written_views import views_as_copies
from opbridge._formulas.dependencies import Dependencies, hook
from opbridge._formulas.derivatives import Function, Mask, Tensors, with_gradients
from opbridge._formulas.floats import with_float_formulas
from opbridge._formulas.symbols import Symbols
from opbridge._formulas.trace import Settings, Trace, captured_tensor
from opbridge._formulas.traced_graph import TracedGraph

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
    job = _Job(function, settings, dependencies, tensors, scalars)
    return job.run(lambda graph, writes: (graph.whole(writes), None))[0]


def trace_both_passes(
    function: Function,
    settings: Settings,
    dependencies: Dependencies,
    tensors: Tensors,
    scalars: Sequence[Any],
    wanted: Mask,
    seeded: Mask,
) -> tuple[Trace, Trace | None]:
    """As ``TracedGraph.both_passes``, or a trace without a graph and None."""
    both = with_gradients(settings.name, function, wanted, seeded)
    job = _Job(both, dataclasses.replace(settings, is_derived=True), dependencies, tensors, scalars)
    return job.run(lambda graph, _: graph.both_passes(len(seeded)))


@functools.cache
def _make_the_cuda_stand_in_last() -> None:
    """Without a GPU, the first fake tensor installs a stand-in for CUDA for the whole process.

    In older releases that is freed when its thread ends, so one that never ends gets there first.
    """
    if torch.__version__ >= "2.13" or torch.cuda.is_available():
        return
    is_installed = threading.Event()

    def hold() -> None:
        torch._C._ensureCUDADeviceGuardSet()
        is_installed.set()
        threading.Event().wait()

    threading.Thread(target=hold, daemon=True).start()
    is_installed.wait()


#: Takes the graph and the positions that it writes. Gives a forward and its backward.
_Finish = Callable[[TracedGraph, Sequence[int]], tuple[Trace, Trace | None]]


@dataclasses.dataclass(frozen=True)
class _Job:
    function: Function
    settings: Settings
    dependencies: Dependencies
    tensors: Tensors
    scalars: Sequence[Any]

    def run(self, finish: _Finish) -> tuple[Trace, Trace | None]:
        """A new thread has none of the caller's modes, transforms, hooks or autocast."""

        def work() -> tuple[Trace, Trace | None]:
            with _lock, torch.autograd.set_multithreading_enabled(False), torch.no_grad():
                tracer = self._record_somehow()
                graph = tracer.graph()
                if graph is None:
                    return Trace(tracer.symbols.conditions()), None
                return finish(graph, tracer.writes)

        _make_the_cuda_stand_in_last()
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            return thread.submit(work).result()

    def _record_somehow(self) -> "_Tracer":
        """Some code takes only plain numbers. Its scalars are then fixed, and at last its sizes."""
        for has_free_scalars in () if self.dependencies.needs_plain_numbers() else (True, False):
            try:
                return self._record(True, has_free_scalars)
            except Exception as error:
                names_symbols = re.search(r"\bs\d+\b", str(error))  # The last try gives numbers.
                if str(error).startswith(f"{self.settings.name}: ") and not names_symbols:
                    raise
        return self._record(False, False)

    def _record(self, has_free_sizes: bool, has_free_scalars: bool) -> "_Tracer":
        tracer, settings = _Tracer(self, has_free_sizes, has_free_scalars), self.settings
        try:
            with quietly():
                tracer.record()
        except _UNTRACEABLE:
            pass
        except _BRANCHES_ON_DATA as error:
            if not settings.is_derived:
                raise RuntimeError(
                    f"{settings.name}: its formula branches on a tensor's values, which one trace "
                    "cannot follow. Use torch.where, or pass the condition as a bool."
                ) from error
        except AssertionError as error:
            if "convert all Tensors to FakeTensors" not in str(error):
                raise
            if not settings.is_derived:
                raise captured_tensor(settings.name, "a tensor") from error
        return tracer


def _fill(x: Tensor, value: Any) -> Any:
    """It does not read ``x``, which in some derivatives is an ``empty`` that would be a step."""
    if not x.is_contiguous():
        return NotImplemented
    return torch.full(x.shape, value, dtype=x.dtype, device=x.device)


class _Tracer:
    def __init__(self, job: _Job, has_free_sizes: bool, has_free_scalars: bool) -> None:
        self._job, self.symbols = job, Symbols()
        self._tensors = [
            self.symbols.tensor(at, x, has_free_sizes and at not in job.settings.fixed)
            for at, x in enumerate(job.tensors)
        ]
        self._scalars = [
            self.symbols.scalar(at, x, has_free_scalars) for at, x in enumerate(job.scalars)
        ]
        self._module: fx.GraphModule | None = None
        #: The positions of the tensors that it writes. Their new values follow the results.
        self.writes: list[int] = []

    def record(self) -> None:
        def flat(*values: Any) -> list[Tensor | None]:
            results = self._job.function(values[: len(self._tensors)], values[len(self._tensors) :])
            return [
                y if y is None else y.resolve_conj().resolve_neg().contiguous() for y in results
            ]

        module = self._make_fx(flat)
        ops = {node.target for node in module.graph.nodes if isinstance(node.target, OpOverload)}
        for op in ops:
            if public := hook("arguments").public_names.get(op.name()):
                self._job.dependencies.add_op(public)
        if any(op._schema.is_mutable for op in ops):
            with views_as_copies():
                module = self._make_fx(functools.partial(self._functional, module))
        unwrap_effects(module.graph)
        self._module = module

    def _make_fx(self, function: Callable[..., Any]) -> fx.GraphModule:
        table = with_float_formulas(decompositions() | {torch.ops.aten.fill.Scalar: _fill})
        with self.symbols.mode, enable_python_dispatcher():
            module: fx.GraphModule = make_fx(lambda *values: function(*values), table)(
                *self._tensors, *self._scalars
            )
        for node in reversed(module.graph.nodes):
            # A call that raised, and whose error the function caught.
            has_result = isinstance(node.target, OpOverload) and node.target._schema.returns
            if has_result and "val" not in node.meta and not node.users:
                module.graph.erase_node(node)
        return module

    def _functional(self, module: fx.GraphModule, *values: Any) -> list[Any]:
        """``torch.func.functionalize`` loses some writes to views."""
        with FunctionalTensorMode():
            wrapped = pytree.tree_map_only(Tensor, FunctionalTensor.to_functional, values)
            results = fx.Interpreter(module).run(*wrapped)
            self.writes = [
                at
                for at, x in enumerate(wrapped)
                if isinstance(x, FunctionalTensor)
                and torch._functionalize_has_data_mutation(x.elem)  # type: ignore[attr-defined]
            ]
            ends = [*results, *(wrapped[at] for at in self.writes)]
            return [y if y is None else y.from_functional() for y in ends]

    def graph(self) -> TracedGraph | None:
        """None if PyTorch must run the function. An empty tensor is not worth a compile."""
        if self._module is None:
            return None
        settings = self._job.settings
        if not settings.may_draw and any(map(draws_at_random, self._module.graph.nodes)):
            raise RuntimeError(
                f"{settings.name}: its formula draws random numbers, which its backward would draw "
                "again. Pass them as a tensor, or declare an rng parameter."
            )
        if any(x is not None and x.numel() == 0 for x in self._job.tensors):
            return None
        graph = TracedGraph(settings.name, self._module, self.symbols, self._tensors)
        return graph if graph.is_native() else None
