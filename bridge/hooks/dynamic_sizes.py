"""Gives ops with `dyn` extents their fake kernels. Only Python can make a data-dependent symbol."""

import json
import sys
from typing import Any

_registered: set[str] = set()


def after_load(state: str) -> None:
    torch = sys.modules.get("torch")
    if torch is None:
        return
    for op in json.loads(state)["ops"]:
        if op["sized_twin"] and op["name"] not in _registered:
            _registered.add(op["name"])
            _register(torch, op["name"], op["sized_twin"], op["dynamic_count"])


def _register(torch: Any, name: str, twin: str, count: int) -> None:
    namespace, twin_name = twin.split("::")
    sized = getattr(getattr(torch.ops, namespace), twin_name).default

    def fake(*args: Any, **kwargs: Any) -> Any:
        context = torch.library.get_ctx()
        symbols = [context.new_dynamic_size() for _ in range(count)]
        return sized(*symbols, *args, **kwargs)

    torch.library.register_fake(name, fake)
