from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

class Op:
    _overload: Any
    __name__: str
    def __new__(cls, qualified_name: str, overload: Any, /) -> Op: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
    @classmethod
    def _set_traced_call(cls, function: Callable[..., Any], /) -> None: ...

class Graph:
    name: str
    digest: str
    input_names: list[str]
    weight_names: list[str]
    output_count: int
    def fast_call(self) -> Callable[[object, tuple[Any, ...], dict[str, Any]], Any]: ...
    def explain(self) -> bytes: ...
    def watch(
        self,
        arguments: Sequence[Tensor],
        copy_results: bool,
        watch: Callable[[str, float, list[Tensor]], None],
        /,
    ) -> None: ...
    def save(self, path: bytes, weights: Sequence[Tensor], /) -> None: ...
    def to_bytes(self) -> bytes: ...
    @staticmethod
    def from_bytes(bundle: bytes, name: bytes, /) -> Graph: ...

def load_graph(
    path: bytes, module: bytes | None, params: bytes | None, /
) -> tuple[Graph, list[Tensor]]: ...
def describe(path: bytes, list_nodes: bool, /) -> str: ...
