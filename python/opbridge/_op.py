"""The Python side of ``lib.op``, whose calls are handled in C++."""

import functools
from typing import Any

import torch

from opbridge import _installation  # noqa: F401  The plugin must be loaded first.
from opbridge._native import Op


@functools.cache
def op_named(namespace: str, name: str) -> Op:
    overload = getattr(getattr(torch.ops, namespace), name).default
    op = Op(f"{namespace}::{name}", overload)
    vars(op).update(_overload=overload, __name__=name, __qualname__=f"{namespace}.{name}")
    return op


def document(op: Op, signature: str) -> None:
    op.__doc__ = op._overload.overloadpacket.__doc__ = f"{op.__name__}{signature}"


def _call_when_traced(self: Op, *args: Any, **kwargs: Any) -> Any:
    return self._overload(*args, **kwargs)


def _describe(self: Op) -> str:
    return f"<op {self._overload.namespace}::{self.__doc__ or self.__name__}>"


def _reduce(self: Op) -> tuple[Any, ...]:
    return restore, (self._overload.namespace, self.__name__)


def restore(namespace: str, name: str) -> Op:
    """Pickles name this function."""
    if not hasattr(getattr(torch.ops, namespace), name):
        raise RuntimeError(f"{namespace}::{name} is not loaded. Load its module before unpickling.")
    return op_named(namespace, name)


Op._set_traced_call(_call_when_traced)
Op.__repr__ = _describe  # type: ignore[method-assign, assignment]
Op.__reduce__ = _reduce  # type: ignore[method-assign, assignment]
