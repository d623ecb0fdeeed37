"""What stands behind ``opbridge.compile``."""

import contextlib
import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, cast

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from opbridge._compiler import probes
from opbridge._compiler.aliasing import refuse_shared_memory, refuse_writes_to_shared_state
from opbridge._compiler.faithful import OutsideWriteError
from opbridge._compiler.gradients import Gradients
from opbridge._compiler.inner_derivatives import paths_requiring_grad
from opbridge._compiler.lowering import Lowering, Request
from opbridge._compiler.model_function import ModelFunction
from opbridge._compiler.model_state import ModelState
from opbridge._compiler.options import Options
from opbridge._compiler.programs import example_of, shapes_of
from opbridge._compiler.recording import Arguments, Example, Recorder, Recording, is_literal
from opbridge._compiler.redefinition import Redefinitions
from opbridge._compiler.tracing import Traced
from opbridge._compiler.watching import share_state, watch_model
from opbridge._compiler.written_views import names_a_place, views_as_copies
from opbridge._convention import Convention
from opbridge._formulas.dependencies import Dependencies
from opbridge._layouts import describe_layout, empty_with_layout_of, has_layout


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.training = False
        # Built-in functions and ops have no signature to read.
        has_signature = inspect.isfunction(function) or inspect.ismethod(function)
        self.forward = function if has_signature else lambda *inputs: function(*inputs)

    def adopt(self, modules: Iterable[nn.Module]) -> bool:
        """Export follows the writes to a buffer only if a submodule holds it. This works once."""
        owners = [] if self._modules else [each for each in modules if list(each.buffers())]
        for number, module in enumerate(owners):
            self.add_module(str(number), module)
        return bool(owners)


def compile_exported(
    model: Callable[..., Any] | ExportedProgram,
    example_inputs: Any,
    dynamic_shapes: Any,
    options: Options,
) -> nn.Module:
    is_object = isinstance(model, nn.Module | ExportedProgram)
    name = type(model).__name__ if is_object else getattr(model, "__name__", "graph")
    given = _as_arguments(model, example_inputs)
    if isinstance(model, ExportedProgram):
        module: nn.Module = model.module()
    else:
        module = model if isinstance(model, nn.Module) else _Function(model)
    bound = _signature(module).bind(*given[0], **given[1])
    # In the order of the parameters, which is that of the graph's inputs.
    named = {key: given[1][key] for key in [*bound.arguments, *given[1]] if key in given[1]}
    arguments = given[0], named
    if isinstance(model, ExportedProgram) and dynamic_shapes is None:
        dynamic_shapes = shapes_of(model, arguments)
    if hasattr(dynamic_shapes, "dynamic_shapes"):  # A collection, which knows tensors by their ids.
        dynamic_shapes = dynamic_shapes.dynamic_shapes(module, *arguments)
    return _compile_module(module, name, arguments, dynamic_shapes, options)


def _compile_module(
    module: nn.Module,
    name: str,
    arguments: Arguments,
    dynamic_shapes: Any,
    options: Options,
) -> nn.Module:
    bound = _signature(module).bind(*arguments[0], **arguments[1])
    recorder = Recorder(module, name, paths_requiring_grad(arguments))

    def again(example: Arguments) -> nn.Module:
        return _compile_module(module, name, example, dynamic_shapes, options)

    try:
        with _plain_modes(), (formulas := Dependencies()).collecting():
            request = Request(name, bound, options)
            net, state = _compile(recorder, request, Example(arguments, dynamic_shapes))
    except OutsideWriteError:
        if not (isinstance(module, _Function) and module.adopt(recorder.outsiders)):
            raise
        return again(arguments)
    if formulas.has_ops():
        net._watched.formulas = Redefinitions(name, formulas, arguments, state, again)
        net._watch(net._watched)
        if not options.freeze:
            net._gradients.model_settings.formulas = formulas
    return cast(nn.Module, net)


def _signature(module: nn.Module) -> inspect.Signature:
    """An exported module lists its keywords last, in the example's order, as if they had places."""
    signature = inspect.signature(module.forward)
    if not (isinstance(module, fx.GraphModule) and hasattr(module, "_in_spec")):
        return signature
    spec: Any = module._in_spec
    keywords = spec.child(1).context
    return signature.replace(
        parameters=[
            each.replace(kind=each.KEYWORD_ONLY) if name in keywords else each
            for name, each in signature.parameters.items()
        ]
    )


def _lower(recording: Recording, request: Request) -> Lowering:
    traced = Traced(recording)
    lowering = Lowering(traced, request)
    if lowering.obstacles and any(map(names_a_place, traced.program.graph.nodes)):
        with views_as_copies():
            return Lowering(Traced(recording), request)
    return lowering


def _as_arguments(model: Any, example_inputs: Any) -> Arguments:
    if isinstance(example_inputs, Mapping):
        return (), dict(example_inputs)
    if example_inputs is not None:
        return tuple(
            example_inputs if isinstance(example_inputs, list | tuple) else [example_inputs]
        ), {}
    if not isinstance(model, ExportedProgram):
        raise TypeError(
            "opbridge.compile: it needs example inputs. For a model with none, pass ()."
        )
    return example_of(model)


@contextlib.contextmanager
def _plain_modes() -> Iterator[None]:
    """Autocast stays, and becomes part of the graph. Its cached casts would be stale weights."""
    had_cache = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        torch.set_autocast_cache_enabled(had_cache)


def _compile(
    recorder: Recorder, request: Request, example: Example
) -> tuple[Any, ModelState | None]:
    """Also gives the model's state for later traces, unless the graph has frozen its weights."""
    recording, layouts = _record(recorder, example)
    probes.refuse_python_state(recorder, recording)
    written = recording.aliasing.written() & recording.state.keys()
    refuse_writes_to_shared_state(request.name, recording.state, written)
    main = _lower(recording, request)
    convention = _with_findings(main, recorder, recording, request.arguments, layouts)

    if request.options.narrow_dtype is not None:
        main.choose_precisions(pytree.tree_leaves(example.arguments))
    alternatives: list[Any] = []

    def add_alternative(other: Recording) -> None:
        alternatives.append(_lower(other, request).as_alternative(main, convention.untracked))

    # At length 1, a call that copied may give a view.
    main.small_sizes.explore(recorder, not layouts, add_alternative)
    net = main.build(convention, alternatives)
    captured = (
        None if request.options.freeze else [main.weights[name] for name in convention.transient]
    )
    net._watch(watch_model(recorder, recording, captured, convention.trains))
    if request.options.freeze:
        return net, ModelState(recorder) if all(map(is_literal, recording.state)) else None
    share_state(net, recorder.model)
    state = ModelState(recorder)
    net._gradients = _gradients(recorder, state, recording, main, convention, example)
    return net, state


def _gradients(
    recorder: Recorder,
    state: ModelState,
    recording: Recording,
    main: Lowering,
    convention: Convention,
    example: Example,
) -> Gradients:
    varying = [node.name in main.argument_names for node in recording.inputs]
    held = {id(main.weights[name]) for name in convention.transient} | recording.noticed.aliased
    weights = list(main.weights.values())
    function = ModelFunction(recorder, state, example.arguments, varying, weights, held)
    if function.settings.asks_for_gradients and probes.depends_on_gradients(recorder, recording):
        function.settings.refuse(
            "the model computes something else when gradients are on, and its graph was traced "
            "without them. Branch on `training` instead, or use torch.compile."
        )
    count = sum(isinstance(x, Tensor) for x in pytree.tree_leaves(example.arguments))
    fixed = range(count, count + len(weights)) if example.dynamic_shapes else range(sys.maxsize)
    return Gradients(recorder.name, function, convention, fixed, main.draws_at_random())


def _record(recorder: Recorder, example: Example) -> tuple[Recording, dict[str, Any]]:
    """Also gives the layouts that the trace is right for alone, by their placeholders' names."""
    given, spec = pytree.tree_flatten(example.arguments)
    # Copies are dense, and tracing cannot take two of them for one tensor.
    leaves = [x.detach().clone() if isinstance(x, Tensor) else x for x in given]
    while True:
        recording = recorder.record_somehow(Example(spec.unflatten(leaves), example.dynamic_shapes))
        inputs = dict(zip(recording.inputs, given, strict=True))
        layouts = {
            node.name: describe_layout(
                (inputs | recording.state)[node], by_offset and node in inputs
            )
            for node, by_offset in _layouts_that_matter(recorder, recording).items()
        }
        # With its gaps in the trace, a view of a larger buffer is written where it lies.
        written = set() if example.dynamic_shapes else recording.aliasing.written() & inputs.keys()
        for node in written:
            refuse_shared_memory(recorder.name, {node.name: inputs[node]}, [node.name])
        unfaithful = [
            at
            for at, node in enumerate(recording.inputs)
            if (node.name in layouts and not has_layout(leaves[at], layouts[node.name]))
            or (node in written and leaves[at].stride() != given[at].stride())
        ]
        if not unfaithful:
            return recording, layouts
        for at in unfaithful:
            leaves[at] = empty_with_layout_of(given[at])


def _layouts_that_matter(recorder: Recorder, recording: Recording) -> dict[fx.Node, bool]:
    """As ``Aliasing``'s, and all the inputs of a model whose code branches on a layout."""
    found = recording.aliasing.layouts_that_matter()
    if probes.depends_on_layout(recorder, recording):
        for node in recording.inputs:
            if isinstance(node.meta.get("val"), Tensor):
                found[node] = found.get(node, False) or recording.noticed.reads_offsets
    return found


def _with_findings(
    main: Lowering,
    recorder: Recorder,
    recording: Recording,
    arguments: inspect.BoundArguments,
    layouts: Mapping[str, Any],
) -> Convention:
    """The convention, with what else a call must share with the example."""
    keywords = [name for name in arguments.kwargs if name not in arguments.arguments]
    is_ordered = probes.depends_on_order(recorder, recording, keywords)
    tracked = probes.tracked_writes(recorder, recording)
    names = main.argument_names
    return dataclasses.replace(
        main.convention,
        is_ordered=is_ordered,
        keywords=keywords if is_ordered else [],
        layouts=[(at, layouts[name]) for at, name in enumerate(names) if name in layouts],
        trains=probes.depends_on_training(recorder, recording),
        untracked=[at for at in main.convention.writes if names[at] not in tracked],
    )
