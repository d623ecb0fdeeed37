"""Keeps ops that return nothing and write nothing, such as checks, in traced graphs."""

import json
import sys
from typing import Any

_registered: set[str] = set()


def after_load(state: str) -> None:
    torch = sys.modules.get("torch")
    if torch is None:
        return
    for op in json.loads(state)["ops"]:
        schema = torch._C._get_schema(op["public"], "")
        if schema.returns or schema.is_mutable:
            continue
        for name in {op["name"], op["public"]} - _registered:
            _registered.add(name)
            _register(torch, name)


def _register(torch: Any, name: str) -> None:
    from torch._library.effects import EffectType
    from torch._subclasses.functional_tensor import FunctionalTensorMode
    from torch.fx.node import has_side_effect

    torch.library._register_effectful_op(name, EffectType.ORDERED)
    namespace, op = name.split("::")
    packet = getattr(getattr(torch.ops, namespace), op)
    has_side_effect(packet)
    has_side_effect(packet.default)
    if not packet.default._can_decompose():
        torch.library.register_torch_dispatch(name, FunctionalTensorMode, _functionalize)


def _functionalize(mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """PyTorch chains effects by a token, which cannot leave a body such as a branch of `cond`.

    Using it there would drop this effect and all the earlier ones. Such a body enters the mode a
    second time, and gets a plain call.
    """
    from torch._subclasses.functional_tensor import PythonFunctionalizeAPI

    if mode.enter_stack.count(True) < 2:
        return mode.__torch_dispatch__(op, types, args, kwargs)
    api: Any = PythonFunctionalizeAPI(mode)
    return api.wrap_tensors(op(*api.unwrap_tensors(args)))
