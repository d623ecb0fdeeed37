"""The swap for the rotary embedding.

Attention calls a global function for it, which all models of a family share. So a swapped layer
runs the same code with that one name changed, to a new name beside the old one.
"""

import inspect
import types
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opbridge import ops
from opbridge._patching.probe import Probe
from opbridge._patching.swap import Forward, IsSwapped, LeftAloneError, Swap, has_kernels

_THEIRS, _OURS = "apply_rotary_pos_emb", "_opbridge_rotary_pos_emb"


@dataclass(frozen=True)
class Rotary(Swap):
    #: Whether angles may be narrower than a head.
    is_partial: bool

    def relies_on(self, owner: Any) -> list[tuple[Any, str]]:
        return [(inspect.getmodule(owner), name) for name in (_THEIRS, "rotate_half")]

    def replace(self, owner: Any, is_swapped: IsSwapped) -> Forward:
        home = inspect.getmodule(owner)
        if inspect.unwrap(owner.forward).__globals__ is not vars(home):
            raise LeftAloneError("something else has replaced its forward")
        renamed = _with_name_changed(owner.forward)
        vars(home).setdefault(_OURS, _rotation(home, self.is_partial))

        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            if is_swapped(self):
                return renamed(self, *args, **kwargs)
            return owner.forward(self, *args, **kwargs)

        return forward

    def verify(self, layer: Any, theirs: Forward, ours: Forward) -> str:
        names = inspect.unwrap(theirs).__globals__
        for width in (16, 8) if self.is_partial else (16,):
            probe = Probe()
            query, key = (probe.leaf(probe.noise(2, heads, 3, 16)) for heads in (4, 2))
            angles = probe.noise(2, 3, width), probe.noise(2, 3, width)
            probe.compare(names[_THEIRS], names[_OURS], query, key, *angles)
        return "rope"


def _rotation(home: Any, is_partial: bool) -> Forward:
    def rotate(*args: Any, **kwargs: Any) -> Any:
        if len(args) != 4 or kwargs or not _fits(is_partial, *args):
            return home.apply_rotary_pos_emb(*args, **kwargs)
        query, key, cos, sin = args
        return _rope(query, cos, sin), _rope(key, cos, sin)

    return rotate


def _fits(is_partial: bool, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> bool:
    if not all(has_kernels(x) for x in (query, key, cos, sin)):
        return False
    if (query.dim(), key.dim(), cos.dim()) != (4, 4, 3) or cos.shape != sin.shape:
        return False
    length, width = cos.shape[1:]
    return width % 2 == 0 and all(
        x.shape[2] == length and (x.shape[3] >= width if is_partial else x.shape[3] == width)
        for x in (query, key)
    )


def _rope(x: Tensor, cos: Tensor, sin: Tensor) -> Any:
    dtype = torch.promote_types(x.dtype, torch.promote_types(cos.dtype, sin.dtype))
    return ops.rope(x.to(dtype), cos.to(dtype), sin.to(dtype), x.shape[-1] - cos.shape[-1])


def _with_name_changed(function: Any) -> Forward:
    """A copy of `function`, and of its decorators, that calls ours in place of theirs."""
    code, closure = function.__code__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        if not any(cell.cell_contents is inner for cell in closure or ()):
            raise LeftAloneError("its forward has a decorator that cannot be followed")
        changed = types.CellType(_with_name_changed(inner))
        closure = tuple(changed if cell.cell_contents is inner else cell for cell in closure)
    elif _THEIRS in code.co_names:
        code = code.replace(co_names=tuple(_OURS if x == _THEIRS else x for x in code.co_names))
    else:
        raise LeftAloneError(f"its forward does not call {_THEIRS}")
    copy = types.FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
