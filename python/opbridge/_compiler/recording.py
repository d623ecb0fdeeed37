"""Runs a model under ``torch.export``, and notices what that alone would miss."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._guards import detect_fake_mode
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from opbridge._compiler.inlining import inline_blocks

aten = torch.ops.aten
Arguments = tuple[tuple[Any, ...], dict[str, Any]]
#: Runs inside the trace, before the model does. It gives the arguments that the model is to get.
Prelude = Callable[[Arguments], Arguments]


@dataclasses.dataclass(frozen=True)
class Example:
    arguments: Arguments
    dynamic_shapes: Any


@dataclasses.dataclass
class Noticed:
    """What the model's code did that its graph does not show."""

    sets_attributes: bool = False
    reads_strides: bool = False
    reads_offsets: bool = False
    #: The parameters that it used but does not own, as in a closure.
    captured: dict[Hashable, Tensor] = dataclasses.field(default_factory=dict)

    def original(self, constant: Any) -> Any:
        """Export keeps only the ``.data`` of a captured parameter, which would go stale."""
        is_plain = type(constant) is Tensor and constant.layout == torch.strided
        return self.captured.get(_place(constant), constant) if is_plain else constant


def _place(x: Tensor) -> Hashable:
    return x.device, x.data_ptr(), x.dtype, x.shape, x.stride()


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


class _Faithful(TorchFunctionMode):
    """Makes the graph show the calls that tracing would pass over."""

    def __init__(self, name: str, noticed: Noticed) -> None:
        super().__init__()
        self._name, self._noticed = name, noticed

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():  # Inside torch.cond and its kind.
            return func(*args, **(kwargs or {}))
        for x in pytree.arg_tree_leaves(*args, **(kwargs or {})):
            if issubclass(type(x), nn.Parameter) and x.layout == torch.strided:
                self._noticed.captured[_place(x)] = x
        if func is Tensor.contiguous:
            func = aten.contiguous.default
        elif func in (Tensor.is_contiguous, Tensor.stride, Tensor.dim_order):
            self._noticed.reads_strides = True
        elif func is Tensor.storage_offset:
            self._noticed.reads_offsets = True
        elif func == Tensor.data.__get__:  # type: ignore[attr-defined]
            func = Tensor.detach
        elif func == Tensor.data.__set__:  # type: ignore[attr-defined]
            if _is_same_view(*args):  # The last step of `x.data += y`.
                return None
            raise RuntimeError(
                f"{self._name}: it assigns to a tensor's .data, which a graph cannot do. Write "
                "`tensor.data.copy_(value)` instead."
            )
        return func(*args, **(kwargs or {}))


def _is_same_view(a: Tensor, b: Tensor) -> bool:
    places = [(x.shape, x.stride(), x.storage_offset()) for x in (a, b)]
    is_alias = a.dtype == b.dtype and torch._C._is_alias_of(a, b)  # type: ignore[attr-defined]
    return is_alias and statically_known_true(sym_eq(*places))


class _Attributes:
    """The Python state of modules: their attributes, and the lists and dicts among those."""

    def __init__(self) -> None:
        self._saved: dict[int, tuple[Any, Any]] = {}

    def save(self, attributes: dict[str, Any], skipped: Sequence[str] = ()) -> None:
        tables = [value for name, value in attributes.items() if name not in skipped]
        for table in (attributes, *tables):
            if isinstance(table, dict | list):
                self._saved.setdefault(id(table), (table, _entries(table)))

    def restore(self) -> bool:
        """Returns whether any had changed."""
        changed = [(table, old) for table, old in self._saved.values() if not _holds(table, old)]
        for table, old in changed:
            table.clear()
            if isinstance(table, dict):
                table.update(old)
            else:
                table.extend(value for _, value in old)
        return bool(changed)


def _entries(table: Any) -> list[tuple[Any, Any]]:
    return list(table.items() if isinstance(table, dict) else enumerate(table))


def _holds(table: Any, entries: list[tuple[Any, Any]]) -> bool:
    pairs = zip(_entries(table), entries, strict=False)
    return len(table) == len(entries) and all(new[1] is old[1] for new, old in pairs)


class _Run:
    """Hooks round one traced call of the model."""

    def __init__(self, recorder: "Recorder", prelude: Prelude | None) -> None:
        self._recorder, self._prelude = recorder, prelude
        self._thread, self._depth = threading.get_ident(), 0
        self.noticed = Noticed()
        self._mode, self._attributes = _Faithful(recorder.name, self.noticed), _Attributes()
        self._given: Mapping[Any, Any] = {}

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        model = self._recorder.model
        with (
            nn.modules.module.register_module_forward_pre_hook(self._notice),
            model.register_forward_pre_hook(self._enter, prepend=True, with_kwargs=True),
            model.register_forward_hook(self._leave, with_kwargs=True, always_call=True),
        ):
            yield

    def _notice(self, module: nn.Module, args: Any) -> None:
        if torch.compiler.is_dynamo_compiling() or threading.get_ident() != self._thread:
            return
        if self._depth > 0 and id(vars(module)) not in self._recorder.modules:
            for attributes in self._recorder.add_modules(module):
                self._attributes.save(attributes)

    def _enter(self, model: nn.Module, args: Any, kwargs: Any) -> Arguments:
        self._depth += 1
        if self._depth > 1:
            return args, kwargs
        own = {id(vars(module)) for module in model.modules()}
        for key, attributes in self._recorder.modules.items():
            # Export makes a write of an assignment to one of the model's own buffers.
            self._attributes.save(attributes, ("_buffers",) if key in own else ())
        self._mode.__enter__()
        if self._prelude is not None:
            args, kwargs = self._prelude((args, kwargs))
        self._given = _tensors_by_path((args, kwargs))
        return args, kwargs

    def _leave(self, model: nn.Module, args: Any, kwargs: Any, result: Any = None) -> None:
        self._depth -= 1
        if self._depth > 0:
            return
        self._mode.__exit__(None, None, None)
        self.noticed.sets_attributes = self._attributes.restore()
        returned = set(map(id, pytree.tree_leaves(result)))
        for path, tensor in _tensors_by_path((args, kwargs)).items():
            if self._given.get(path, tensor) is not tensor and id(tensor) not in returned:
                raise RuntimeError(
                    f"{self._recorder.name}: it replaces the item {pytree.keystr(path[2:])} of an "
                    "argument, which a graph cannot do. Return the new value, or write it with "
                    "`copy_`."
                )


def _tensors_by_path(arguments: Any) -> dict[Any, Tensor]:
    return {path: x for path, x in pytree.tree_leaves_with_path(arguments) if isinstance(x, Tensor)}


class Recorder:
    """Traces one model any number of times, and leaves its attributes as they were."""

    def __init__(self, model: nn.Module, name: str) -> None:
        self.model, self.name = model, name
        #: The attributes of each module that is part of the model or that it called, by their id.
        self.modules: dict[int, dict[str, Any]] = {}
        self.add_modules(model)
        owner = getattr(model.forward, "__self__", None)
        if isinstance(owner, nn.Module):
            self.add_modules(owner)

    def add_modules(self, root: nn.Module) -> list[dict[str, Any]]:
        found = list(map(vars, root.modules()))
        self.modules.update((id(attributes), attributes) for attributes in found)
        return found

    def record(self, example: Example, prelude: Prelude | None = None) -> Recording:
        run = _Run(self, prelude)
        with run.installed():
            program = torch.export.export(
                self.model, *example.arguments, dynamic_shapes=example.dynamic_shapes
            )
        return Recording(example, program, run.noticed)
