"""Lets AOTInductor compile a call whose optional output is absent.

It needs a tensor for each `Tensor` in a schema, and PyTorch cannot compile an op that both writes
in place and returns `Tensor?`. Such a call is therefore traced as the op's filled twin, which
returns an empty tensor in that place.
"""

import json
import sys
from typing import Any

#: For each op, and each of its outputs that is optional, the position of the input that decides.
_present_with: dict[str, list[int | None]] = {}


def after_load(state: str) -> None:
    torch = sys.modules.get("torch")
    if torch is None:
        return
    for op in json.loads(state)["ops"]:
        is_known = op["name"] in _present_with
        if is_known or op["filled_twin"]:
            _present_with[op["name"]] = op["present_with"]
        if op["filled_twin"] and not is_known:
            _register(torch, _overload(torch, op["name"]), _overload(torch, op["filled_twin"]))


def _overload(torch: Any, name: str) -> Any:
    namespace, op = name.split("::")
    return getattr(getattr(torch.ops, namespace), op).default


def _register(torch: Any, op: Any, twin: Any) -> None:
    from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode

    def fake(*args: Any) -> Any:
        given = next(x for x in torch.utils._pytree.tree_leaves(args) if torch.is_tensor(x))
        empty = [
            given.new_empty(0, dtype=torch.uint8) if y is None else y for y in _listed(op(*args))
        ]
        return _as_returned(empty)

    def trace(mode: Any, _op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        absent = [
            at is not None and (at >= len(args) or args[at] is None)
            for at in _present_with[op.name()]
        ]
        if not any(absent) or not _is_for_aot_inductor():
            return mode.__torch_dispatch__(op, types, args, kwargs)
        results = _listed(mode.__torch_dispatch__(twin, types, args, kwargs))
        return _as_returned([None if gone else y for gone, y in zip(absent, results, strict=True)])

    torch.library.register_fake(twin.name(), fake)
    torch.library.register_torch_dispatch(op.name(), ProxyTorchDispatchMode, trace)


def _is_for_aot_inductor() -> bool:
    inductor = sys.modules.get("torch._inductor.virtualized")
    return inductor is not None and inductor.V.aot_compilation is True


def _listed(returned: Any) -> list[Any]:
    return list(returned) if isinstance(returned, tuple | list) else [returned]


def _as_returned(results: list[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)
