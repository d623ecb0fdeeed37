"""Chooses what a graph must watch in the model that it was compiled from."""

from collections.abc import Collection, Sequence
from typing import Any, cast

from torch import Tensor, nn

from opbridge._compiler.python_state import outer_variables, parts
from opbridge._compiler.recording import Recorder, Recording
from opbridge._model_watch import ModelWatch, Table

_WEIGHTS = ("_parameters", "_buffers")
_STRUCTURE = {
    "_modules": "a submodule was added, removed or replaced",
    "_forward_pre_hooks": "a hook was added or removed",
    "_forward_hooks": "a hook was added or removed",
}


def share_state(mirror: nn.Module, model: nn.Module) -> None:
    """Gives ``mirror`` the model's own tables of weights, so that each sees the other's changes."""
    for table in ("_parameters", "_buffers", "_non_persistent_buffers_set"):
        vars(mirror)[table] = vars(model)[table]
    for name, child in model._modules.items():
        if child is not None:
            share_state(cast(nn.Module, mirror._modules.setdefault(name, nn.Module())), child)


def watch_model(
    recorder: Recorder, main: Recording, captured: Sequence[Tensor] | None, trains: bool
) -> ModelWatch:
    """``captured`` lists the tensors that the graph holds itself, or is None if it is frozen.

    A live graph finds the model's own parameters and buffers anew in each call.
    """
    modules = recorder.modules.values()
    watch = ModelWatch(training=[each for each in modules if trains and each.get("training")])
    if captured is None:
        return watch
    own = {id(vars(module)): module for module in recorder.model.modules()}
    held = set(map(id, captured)) | main.noticed.aliased
    for attributes in modules:
        _watch_structure(watch, attributes)
        skipped = _WEIGHTS if id(attributes) in own else ()
        _watch_way_to(watch, held, attributes, skipped, {}, 0)
    _watch_way_to(watch, held, outer_variables(recorder.model.forward), (), {}, 0)
    for module in own.values():
        if items := [
            (key, x) for key, x in module._buffers.items() if id(x) in main.noticed.aliased
        ]:
            watch.fixed.append(
                ((module._buffers, -1, items), "a buffer that it also holds elsewhere was replaced")
            )
        if isinstance(module, nn.ParameterList | nn.ParameterDict):
            table = module._parameters
            watch.fixed.append(((table, len(table), []), "a parameter was added or removed"))
    # What the model itself sets up when it is called, such as a hook, is part of the trace.
    watch.fixed = [each for each in watch.fixed if not _is_set_up(each[0], main)]
    watch.ties = _ties(own.values())
    watch.values = [(x, x.detach().clone()) for x in main.noticed.read_values.values()]
    return watch


def _is_set_up(table: Table, main: Recording) -> bool:
    return table[1] != -1 and id(table[0]) in main.noticed.changes


def _watch_structure(watch: ModelWatch, attributes: dict[str, Any]) -> None:
    for name, change in _STRUCTURE.items():
        table = attributes[name]
        watch.fixed.append(((table, len(table), list(table.items())), change))
    for table in (attributes[name] for name in _WEIGHTS):
        if absent := [(key, x) for key, x in table.items() if x is None]:
            watch.fixed.append(((table, -1, absent), "a weight that was None was set"))
    if "forward" in attributes:
        items = [("forward", attributes["forward"])]
        watch.fixed.append(((attributes, -1, items), "a method was replaced"))
    else:
        watch.unpatched.append(attributes)


def _watch_way_to(
    watch: ModelWatch,
    held: Collection[int],
    table: Any,
    skipped: Collection[str],
    seen: dict[int, bool],
    depth: int,
) -> bool:
    """Watches each step from the table to a tensor whose id is ``held``. Says if there is one."""
    if held and table is not None and id(table) not in seen:
        seen[id(table)] = False
        steps = [
            (key, value)
            for key, value, inner in parts(table, depth)
            if key not in skipped
            if id(value) in held or _watch_way_to(watch, held, inner, (), seen, depth + 1)
        ]
        if steps:
            size = -1 if isinstance(table, dict) else len(table)
            watch.fixed.append(((table, size, steps), "a tensor that it reads was replaced"))
            seen[id(table)] = True
    return seen.get(id(table), False)


def _ties(modules: Collection[nn.Module]) -> list[list[tuple[dict[str, Any], str]]]:
    """A trace reads a tied weight under only one of its names."""
    places: dict[int, list[tuple[dict[str, Any], str]]] = {}
    for table in (vars(module)[name] for module in modules for name in _WEIGHTS):
        for key, weight in table.items():
            if weight is not None:
                places.setdefault(id(weight), []).append((table, key))
    return [tie for tie in places.values() if len(tie) > 1]
