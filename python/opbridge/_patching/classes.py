"""Swaps a layer by giving it a subclass of its class, with the same name and another forward.

So the layer stays the same object, with its hooks, its parameters and its place in any wrapper.
"""

import contextlib
import functools
import inspect
from dataclasses import dataclass
from typing import Any

from torch import nn

from opbridge._patching.head import Loss
from opbridge._patching.probe import probing
from opbridge._patching.report import PatchReport
from opbridge._patching.swap import MARK, Forward, LeftAloneError, Swap, is_under_a_users_mode
from opbridge._patching.table import FAMILIES, ROLES, swap_for

_UNKNOWN = f"it is not from {', '.join(FAMILIES)}"


#: Functions that a swap stands for: the holder of each, its name, and what it was.
_Functions = tuple[tuple[Any, str, Any], ...]


@dataclass(frozen=True)
class _Origin:
    """Of one of our subclasses."""

    base: type
    swap: Swap
    theirs: Forward


def patch_all(model: nn.Module, loss: bool) -> PatchReport:
    report = PatchReport({}, {}, {})
    for name, layer in model.named_modules():
        if not _is_candidate(layer):
            continue
        report._classes[name] = type(layer).__name__
        try:
            report.swapped[name] = _swap(layer, loss)
        except LeftAloneError as error:
            restore(layer)
            report.left_alone[name] = str(error)
    if not report._classes:
        report._classes[""], report.left_alone[""] = type(model).__name__, _UNKNOWN
    return report


def restore(layer: nn.Module) -> None:
    """Without the mark, our forward calls theirs. That covers FSDP's subclass of ours."""
    vars(layer).pop(MARK, None)
    if origin := vars(type(layer)).get("_origin_of_patch"):
        layer.__class__ = origin.base


def _is_candidate(layer: nn.Module) -> bool:
    """Whether it is named as such a layer of any family is, and is no wrapper from peft."""
    names = [each.__name__ for each in type(layer).__mro__]
    is_wrapper = any(name.startswith("PeftModel") for name in names)
    return any(name.endswith(ROLES) for name in names) and not is_wrapper


def _swap(layer: nn.Module, loss: bool) -> str:
    was_swapped = MARK in vars(layer)
    restore(layer)
    owner = next(each for each in type(layer).__mro__ if "forward" in vars(each))
    is_ours = "_origin_of_patch" in vars(owner)
    with probing():
        patched: Any = owner if is_ours else _subclass_for(type(layer), owner)
        origin: _Origin = patched._origin_of_patch
        if isinstance(origin.swap, Loss) and not loss:
            raise LeftAloneError("patch was given loss=False")
        if "forward" in vars(layer) and not was_swapped:
            raise LeftAloneError("its forward is wrapped, as by accelerate. Patch it before that")
        if "parametrizations" in layer._modules:
            raise LeftAloneError("it has parametrizations")
        op = origin.swap.verify(layer, origin.theirs, patched.forward)
    if not is_ours:
        layer.__class__ = patched
    vars(layer)[MARK] = True
    return op


def _subclass_for(base: type, owner: type) -> type:
    """`owner` is the class from which `base` has its forward."""
    if (swap := swap_for(owner)) is None:
        is_derived = any(map(swap_for, owner.__mro__))
        raise LeftAloneError("its class has a forward of its own" if is_derived else _UNKNOWN)
    places = (owner, "forward"), *swap.relies_on(owner)
    return _subclass(base, swap, tuple((*place, getattr(*place)) for place in places))


@functools.cache
def _subclass(base: type, swap: Swap, functions: _Functions) -> type:
    def is_swapped(layer: Any) -> bool:
        for holder, name, function in functions:
            # The instance, or a class that it has been given since, may override a helper.
            is_helper = holder is owner and name != "forward"
            found = getattr(type(layer) if is_helper else holder, name)
            if found is not function or (is_helper and name in layer.__dict__):
                return False
        return hasattr(layer, MARK) and not is_under_a_users_mode()

    owner, _, theirs = functions[0]
    forward = swap.replace(owner, is_swapped)
    # The Trainer reads the signature. With `__wrapped__`, accelerate would unwrap the swap.
    vars(forward)["__signature__"] = inspect.signature(theirs)
    forward.__doc__ = theirs.__doc__

    members = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {"forward": forward, "_origin_of_patch": _Origin(base, swap, theirs)}
    return type(base.__name__, (base,), members | {"__reduce_ex__": _reduce})


def _reduce(layer: Any, protocol: int) -> Any:
    """A copy or a pickle is made as the original class, and swapped again once it is whole."""
    make = unpickle if MARK in vars(layer) else object.__new__
    return make, (layer._origin_of_patch.base,), layer.__getstate__()


def unpickle(base: type) -> nn.Module:
    """Pickles name this function."""
    layer: nn.Module = object.__new__(_awaiting_state(base))
    return layer


@functools.cache
def _awaiting_state(base: type) -> type:
    def set_state(layer: nn.Module, state: dict[str, Any]) -> None:
        layer.__class__ = base
        layer.__setstate__(state)
        # The code that it is loaded into may not be the code that it was verified against.
        with contextlib.suppress(LeftAloneError):
            _swap(layer, loss=True)

    return type(base.__name__, (base,), {"__module__": base.__module__, "__setstate__": set_state})
