"""Lets the policy of a selective checkpoint know an op that runs as one of its private twins.

The draw of an `rng` is always kept, since a backward must get the values that gave a kept result.
"""

import functools
import json
import sys
from collections.abc import Callable
from typing import Any

#: The range that ops/random.cpp draws from.
_DRAW = (0, 2**62)
#: The public op of each twin.
_public: dict[Any, Any] = {}


def after_load(state: str) -> None:
    torch = sys.modules.get("torch")
    if torch is None:
        return
    for op in json.loads(state)["ops"]:
        if op["name"] == op["public"]:
            continue
        if not _public:
            _extend_modes(torch)
        _public[_overload(torch, op["name"])] = _overload(torch, op["public"])


def _overload(torch: Any, name: str) -> Any:
    namespace, op = name.split("::")
    return getattr(getattr(torch.ops, namespace), op).default


def _extend_modes(torch: Any) -> None:
    from torch.utils import checkpoint

    module: Any = checkpoint
    forward, replay = module._CachingTorchDispatchMode, module._CachedTorchDispatchMode
    for mode in forward, replay:
        mode.__init__ = _translating(torch, mode.__init__)
    replay.__torch_dispatch__ = _drawing_again(torch, replay.__torch_dispatch__)


def _is_draw(torch: Any, op: Any, args: tuple[Any, ...]) -> bool:
    if op is not torch.ops.aten.randint.low:
        return False
    return all(type(bound) is int for bound in args[:2]) and tuple(args[:2]) == _DRAW


def _translating(torch: Any, initialise: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(initialise)
    def with_translation(self: Any, policy_fn: Any, *args: Any, **kwargs: Any) -> None:
        initialise(self, functools.partial(_ask, torch, policy_fn), *args, **kwargs)

    return with_translation


def _ask(torch: Any, policy: Any, context: Any, op: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _is_draw(torch, op, args):
        return torch.utils.checkpoint.CheckpointPolicy.MUST_SAVE
    if (public := _public.get(op)) is None:
        return policy(context, op, *args, **kwargs)
    names = {argument.name for argument in public._schema.arguments}
    given = zip(op._schema.arguments, args, strict=False)
    return policy(context, public, *(x for argument, x in given if argument.name in names))


def _drawing_again(torch: Any, dispatch: Callable[..., Any]) -> Callable[..., Any]:
    """The random ops that follow must find the generator as they did in the forward."""

    @functools.wraps(dispatch)
    def with_draw(self: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _is_draw(torch, op, args) and not torch.compiler.is_compiling():
            op(*args, **(kwargs or {}))
        return dispatch(self, op, types, args, kwargs)

    return with_draw
