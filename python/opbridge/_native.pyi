from collections.abc import Callable
from typing import Any

class Op:
    _overload: Any
    __name__: str
    def __new__(cls, qualified_name: str, overload: Any, /) -> Op: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
    @classmethod
    def _set_traced_call(cls, function: Callable[..., Any], /) -> None: ...
