"""Runs a model under ``torch.export``, and notices what that alone would miss."""

import contextlib
import dataclasses
import functools
import logging
import threading
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx, nn
from torch._guards import detect_fake_mode
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils import _pytree as pytree
from torch.utils._pytree import MappingKey

from opbridge._compiler.aliasing import Aliasing
from opbridge._compiler.assignments import Assignments
from opbridge._compiler.faithful import DifferentiatesError, Faithful, Noticed, OutsideWriteError
from opbridge._compiler.inlining import inline_blocks
from opbridge._compiler.inner_derivatives import call_as_one_graph
from opbridge._compiler.python_state import (
    Snapshot,
    entries,
    gains_tensor,
    outer_variables,
    random_state,
)

aten = torch.ops.aten
Arguments = tuple[tuple[Any, ...], dict[str, Any]]
#: Runs inside the trace, before the model does. It gives the arguments that the model is to get.
Prelude = Callable[[Arguments], Arguments]


@dataclasses.dataclass(frozen=True)
class Example:
    arguments: Arguments
    dynamic_shapes: Any


class Recording:
    """The calls that the model's own code made, before any is taken apart."""

    def __init__(self, example: Example, program: ExportedProgram, noticed: Noticed) -> None:
        self.example, self.program, self.noticed = example, program, noticed
        self.graph = inline_blocks(program.graph_module)
        #: What the model, and the ops that it called, found to be true of the sizes.
        self.guards = guards_of(program)
        placeholders = self.graph.find_nodes(op="placeholder")
        specs = dict(zip(placeholders, program.graph_signature.input_specs, strict=True))
        #: One for each leaf of the example's arguments.
        self.inputs = [node for node, spec in specs.items() if spec.kind is InputKind.USER_INPUT]
        state = program.state_dict | program.constants
        #: The model's own tensor, for each of the other placeholders.
        self.state: dict[fx.Node, Any] = {
            node: noticed.original(state[spec.target])
            for node, spec in specs.items()
            if spec.target in state
        }

    @functools.cached_property
    def aliasing(self) -> Aliasing:
        return Aliasing(self.graph)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """A trace that fails is an answer here, but PyTorch would log it as an error."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


def shape_env_of(program: ExportedProgram) -> Any:
    placeholders = program.graph.find_nodes(op="placeholder")
    mode = detect_fake_mode([node.meta.get("val") for node in placeholders])
    return None if mode is None else mode.shape_env


def guards_of(program: ExportedProgram) -> list[Any]:
    sizes = shape_env_of(program)
    return [] if sizes is None else [sizes.replace(guard.expr) for guard in sizes.guards]


def is_literal(placeholder: fx.Node) -> bool:
    """Whether a constant is a ``torch.tensor(...)`` in the model's code."""
    return all(user.target is aten.lift_fresh_copy.default for user in placeholder.users)


class _Run:
    """Stands round one traced call of the model."""

    def __init__(self, recorder: "Recorder", prelude: Prelude | None) -> None:
        self._recorder, self._prelude = recorder, prelude
        self._thread, self._is_inside = threading.get_ident(), False
        self.noticed = Noticed(differentiates=recorder.differentiates)
        self._attributes, self._outer = Snapshot(), Snapshot(tensors_only=True)
        self._variables = outer_variables(recorder.model.forward)
        tables = (module._buffers for module in recorder.model.modules())
        self._buffers = {
            id(x): (table, name) for table in tables for name, x in table.items() if x is not None
        }

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Hooks would not do: under export, none runs after the model has raised."""
        with (
            nn.modules.module.register_module_forward_pre_hook(self._notice),
            mock.patch.object(self._recorder.model, "_compiled_call_impl", self._call),
        ):
            yield

    def _notice(self, module: nn.Module, args: Any) -> None:
        if torch.compiler.is_dynamo_compiling() or threading.get_ident() != self._thread:
            return
        if self._is_inside and id(vars(module)) not in self._recorder.modules:
            self._recorder.outsiders.append(module)
            for attributes in self._recorder.add_modules(module):
                self._attributes.save(attributes)

    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        model = self._recorder.model
        if self._is_inside:
            return model._call_impl(*args, **kwargs)
        stand_ins: dict[int, Any] = {
            key: table[name] for key, (table, name) in self._buffers.items()
        }
        call = functools.partial(self._call_model, stand_ins)
        if self._recorder.differentiates:
            return call_as_one_graph(call, (args, kwargs), self._recorder.tracked, self.noticed)
        return call((args, kwargs))

    def _call_model(self, stand_ins: Mapping[int, Any], arguments: Arguments) -> Any:
        model, (args, kwargs) = self._recorder.model, arguments
        assignments = Assignments(model)
        faithful = Faithful(self._recorder.name, self.noticed, stand_ins)
        with self._state_restored(), faithful, assignments.watching():
            if self._prelude is not None:
                args, kwargs = self._prelude((args, kwargs))
            given = _tensors_by_path((args, kwargs))
            result = assignments.settle(model._call_impl(*args, **kwargs))
        self.noticed.changes |= assignments.changes()
        if self.noticed.differentiates:
            buffers = ((key, table.get(name)) for key, (table, name) in self._buffers.items())
            self.noticed.without_history = {
                key for key, x in buffers if x is not None and not x.requires_grad
            }
        if gains_tensor(outer_variables(model.forward), entries(self._variables)):
            raise RuntimeError(
                f"{self._recorder.name}: it assigns a tensor to a global or nonlocal variable, "
                "which a graph cannot do. Hold it in a module's buffer, and write that."
            )
        self._check_arguments(given, (args, kwargs), result)
        return result

    @contextlib.contextmanager
    def _state_restored(self) -> Iterator[None]:
        own = {id(vars(module)) for module in self._recorder.model.modules()}
        for key, attributes in self._recorder.modules.items():
            # An assignment to one of the model's own buffers becomes a write.
            self._attributes.save(attributes, ("_buffers",) if key in own else ())
        self._outer.save(self._variables)
        self._is_inside, generators = True, random_state()
        try:
            yield
        finally:
            self._is_inside = False
            self.noticed.changes = self._attributes.restore() | self._outer.restore()
            if random_state() != generators:
                self.noticed.changes[id(random_state)] = None
            self.noticed.arrays = [x for x, _ in self._attributes.arrays + self._outer.arrays]

    def _check_arguments(
        self, before: Mapping[Any, Tensor], arguments: Arguments, result: Any
    ) -> None:
        returned = set(map(id, pytree.tree_leaves(result)))
        for path, tensor in _tensors_by_path(arguments).items():
            # A new key of a dict is often scratch space, and a caller who wants it gets a KeyError.
            given = before.get(path, tensor if isinstance(path[-1], MappingKey) else None)
            if given is not tensor and id(tensor) not in returned:
                raise RuntimeError(
                    f"{self._recorder.name}: it sets the item {pytree.keystr(path[2:])} of an "
                    "argument, which a graph cannot do. Return the new value, or write it with "
                    "`copy_`."
                )


def _tensors_by_path(arguments: Any) -> dict[Any, Tensor]:
    return {path: x for path, x in pytree.tree_leaves_with_path(arguments) if isinstance(x, Tensor)}


class Recorder:
    """Traces one model any number of times, and leaves its attributes as they were."""

    def __init__(self, model: nn.Module, name: str, tracked: Collection[str]) -> None:
        """``tracked`` has the paths of the arguments that require grad."""
        self.model, self.name, self.tracked = model, name, tracked
        #: Whether the model has been seen to take derivatives itself.
        self.differentiates = False
        self._is_strict = False
        #: The attributes of each module that is part of the model or that it called, by their id.
        self.modules: dict[int, dict[str, Any]] = {}
        #: The outermost of those that are no part of the model.
        self.outsiders: list[nn.Module] = []
        self.add_modules(model)
        owner = getattr(model.forward, "__self__", None)
        if isinstance(owner, nn.Module) and id(vars(owner)) not in self.modules:
            self.outsiders.append(owner)
            self.add_modules(owner)

    def add_modules(self, root: nn.Module) -> list[dict[str, Any]]:
        found = list(map(vars, root.modules()))
        self.modules.update((id(attributes), attributes) for attributes in found)
        return found

    def record_somehow(self, example: Example) -> Recording:
        """Where running the model fails, Dynamo may still read its code, as for calls of NumPy."""
        try:
            return self.record(example)
        except Exception as error:
            # A tensor that NumPy made inside the model also looks like one from outside.
            is_final = str(error).startswith(f"{self.name}: ") and not (
                isinstance(error, OutsideWriteError) and not self.outsiders
            )
            if not (self._is_strict or self.differentiates or is_final):
                self._is_strict = True
                with contextlib.suppress(Exception), quietly():
                    return self._checked_by_a_run(self.record(example))
            if isinstance(error, GuardOnDataDependentSymNode):
                raise RuntimeError(
                    f"{self.name}: its Python code needs a tensor's values, as a branch on them "
                    "or a BatchNorm with momentum=None does, and a graph cannot follow that. Use "
                    "torch.where or torch.cond, or use torch.compile."
                ) from error
            raise

    def _checked_by_a_run(self, recording: Recording) -> Recording:
        """Dynamo's imitation of NumPy differs from it in some dtypes."""
        if recording.aliasing.written():
            raise NotImplementedError("a run would change the model")
        args, kwargs = recording.example.arguments
        results = (each(*args, **kwargs) for each in (recording.program.module(), self.model))
        torch.testing.assert_close(*results, equal_nan=True)
        return recording

    def _record_strictly(self, example: Example, prelude: Prelude | None) -> Recording:
        """Nothing can watch the model, so whatever a probe would ask about is taken to matter."""
        if prelude is not None:
            raise NotImplementedError("strict export runs no code before the model's")
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*side effects")
            program = torch.export.export(
                self.model, *example.arguments, dynamic_shapes=example.dynamic_shapes, strict=True
            )
        recording = Recording(example, program, Noticed(reads_strides=True, reads_offsets=True))
        own = {id(x) for x in (*self.model.parameters(), *self.model.buffers())}
        if not all(id(x) in own or is_literal(node) for node, x in recording.state.items()):
            raise NotImplementedError("nothing would notice a change to a tensor from outside")
        return recording

    def record(self, example: Example, prelude: Prelude | None = None) -> Recording:
        if self._is_strict:
            return self._record_strictly(example, prelude)
        run = _Run(self, prelude)
        try:
            with run.installed():
                program = torch.export.export(
                    self.model, *example.arguments, dynamic_shapes=example.dynamic_shapes
                )
        except DifferentiatesError:
            self.differentiates = True
            return self.record(example, prelude)
        return Recording(example, program, run.noticed)
