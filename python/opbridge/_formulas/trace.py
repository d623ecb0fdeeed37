"""What the tracer is told, and what it gives back."""

import dataclasses
from collections.abc import Container, Sequence

from opbridge import _native

#: A number in postfix order, as ``formulas/arithmetic.h`` reads it.
Tokens = list[float | str]
#: In the order of ``Formula::Trace::Argument::Kind``.
TENSOR, INT, FLOAT32, FLOAT64 = range(4)


@dataclasses.dataclass(frozen=True)
class Settings:
    name: str
    #: The positions of the tensors whose sizes never vary.
    fixed: Container[int] = ()
    #: Whether each run starts from one state of PyTorch's generator.
    may_draw: bool = False
    #: Such a function has been accepted already, so PyTorch runs it if it cannot be traced.
    is_derived: bool = False


@dataclasses.dataclass(frozen=True)
class Trace:
    """As ``Formula::Trace``."""

    conditions: Sequence[Tokens] = ()
    graph: _native.Graph | None = None
    arguments: Sequence[tuple[int, Tokens]] = ()
    results: Sequence[int | None] = ()
    companion: object = None


def captured_tensor(op: str, which: str) -> RuntimeError:
    return RuntimeError(
        f"{op}: its formula reads {which} from outside, whose later changes a trace would miss. "
        "Make it a parameter, or make it inside the function."
    )
