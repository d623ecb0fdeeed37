"""Finds out what a trace depends on, by tracing the model again with that one thing changed."""

import copy
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from opbridge._compiler.behaviour import behave_alike, give_same_result
from opbridge._compiler.faithful import OutsideWriteError
from opbridge._compiler.recording import Arguments, Example, Prelude, Recorder, Recording, quietly


def _again(recorder: Recorder, example: Example, prelude: Prelude | None) -> Recording | None:
    try:
        with quietly():
            return recorder.record(example, prelude)
    except Exception:
        return None


def depends_on_training(recorder: Recorder, main: Recording) -> bool:
    """Whether the model would compute something else after ``eval()``."""
    training = [module for module in recorder.modules.values() if module.get("training")]

    def switch_off(arguments: Arguments) -> Arguments:
        for module in training:
            module["training"] = False  # The recorder puts it back.
        return arguments

    if not training:
        return False
    other = _again(recorder, main.example, switch_off)
    return other is None or not behave_alike(main, other)


def depends_on_gradients(recorder: Recorder, main: Recording) -> bool:
    """Whether it would if autograd were recording it."""

    def tracked(x: Tensor) -> Tensor:
        return x.detach().requires_grad_(x.is_floating_point())

    arguments = pytree.tree_map_only(Tensor, tracked, main.example.arguments)
    with torch.enable_grad():
        other = _again(recorder, Example(arguments, main.example.dynamic_shapes), None)
    return other is None or not behave_alike(main, other)


def depends_on_order(recorder: Recorder, main: Recording, keywords: Sequence[str]) -> bool:
    """Whether it would with the items of its dicts, and its ``**kwargs``, in another order."""
    args, kwargs = main.example.arguments
    if len(keywords) < 2 and not _has_dict([args, list(kwargs.values())]):
        return False

    def rotate(arguments: Arguments) -> Arguments:
        named = {name: _rotated(value) for name, value in arguments[1].items()}
        for name in keywords[:1]:
            named[name] = named.pop(name)
        return _rotated(arguments[0]), named

    other = _again(recorder, main.example, rotate)
    return other is None or not behave_alike(main, other)


def _has_dict(value: Any) -> bool:
    return any(map(_is_dict, pytree.tree_leaves(value, is_leaf=_is_dict)))


def _is_dict(value: Any) -> bool:
    return isinstance(value, dict)


def _rotated(value: Any) -> Any:
    if not _is_dict(value):
        return pytree.tree_map_only(dict, _rotated, value, is_leaf=_is_dict)
    rotated, keys = copy.copy(value), list(value)
    rotated.clear()
    for key in keys[1:] + keys[:1]:
        rotated[key] = _rotated(value[key])
    return rotated


def depends_on_layout(recorder: Recorder, main: Recording) -> bool:
    """Whether it would with its inputs laid out otherwise, because its code asks how they lie."""
    if not (main.noticed.reads_strides or main.noticed.reads_offsets):
        return False
    for lay_out in Tensor.contiguous, _reversed_axes, _with_gaps, _expanded:
        arguments = pytree.tree_map_only(Tensor, lay_out, main.example.arguments)
        other = _again(recorder, Example(arguments, main.example.dynamic_shapes), None)
        if other is None or not behave_alike(main, other):
            return True
        if other.aliasing.layouts_that_matter():
            return True
    return False


def _reversed_axes(x: Tensor) -> Tensor:
    axes = range(x.dim())[::-1]
    return x.permute(tuple(axes)).contiguous().permute(tuple(axes))


def _with_gaps(x: Tensor) -> Tensor:
    return x.new_empty((*x.shape, 2))[..., 1].detach()


def _expanded(x: Tensor) -> Tensor:
    return x.new_empty(()).expand(x.shape).detach()


def refuse_python_state(recorder: Recorder, main: Recording) -> None:
    """A model may set attributes, such as a cached table, if a second call then does the same."""

    def call_once_before(arguments: Arguments) -> Arguments:
        args, kwargs = pytree.tree_map_only(Tensor, Tensor.clone, arguments)
        recorder.model(*args, **kwargs)
        return arguments

    if not main.noticed.changes:
        return
    other = _again(recorder, main.example, call_once_before)
    if other is None or not (_has_settled(main, other) and give_same_result(main, other)):
        raise OutsideWriteError(
            f"{recorder.name}: each call leaves something in a module's attributes, or in another "
            "object, that may change a later call, and a graph cannot keep that. Hold it in a "
            "buffer that the model writes, draw random numbers from PyTorch, or use torch.compile."
        )


def _has_settled(once: Recording, twice: Recording) -> bool:
    """Some tables are in only one of them, such as those of the modules that ``cond`` makes."""
    first, second = once.noticed.changes, twice.noticed.changes
    return all(first[table] == second[table] for table in first.keys() & second.keys())


def tracked_writes(recorder: Recorder, main: Recording) -> set[str]:
    """As ``Aliasing``'s. The model's ``no_grad`` blocks show only when gradients are on."""
    if not main.aliasing.tracked_writes():
        return set()
    # A later call may bring history in any argument.
    leaves = pytree.tree_leaves_with_path(main.example.arguments)
    paths = {pytree.keystr(at) for at, x in leaves if torch.is_tensor(x) and x.is_floating_point()}
    with torch.enable_grad(), mock.patch.object(recorder, "tracked", paths):
        other = _again(recorder, main.example, None)
    recording = other or main
    plain = [
        node
        for node, x in recording.state.items()
        if not (isinstance(x, nn.Parameter) or getattr(x, "requires_grad", True))
    ]
    cleared = recording.noticed.without_history
    untracked = {node.name for node, x in recording.state.items() if id(x) in cleared}
    return recording.aliasing.tracked_writes(plain) - untracked
