"""``opbridge.compile``, which imports the tracer only when it is called."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from torch import Tensor

from opbridge._graph import GraphModule

if TYPE_CHECKING:
    from torch.export import ExportedProgram


def compile(
    model: "Callable[..., Any] | ExportedProgram",
    example_inputs: Tensor | Sequence[Any] | Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    freeze: bool = False,
    *,
    precision: str | None = None,
    cuda_graph: bool = False,
) -> GraphModule:
    """Trace a module or function, and compile it into one native call.

    ``example_inputs`` are its arguments, by position or by name. Their shapes are fixed, except as
    ``dynamic_shapes`` says in the form that ``torch.export.export`` takes. An ``ExportedProgram``
    brings both of those with it.

    The result shares the model's weights and sees each change to them. It has derivatives of any
    order, each compiled when it is first needed. With ``freeze`` it takes a copy of the weights
    instead, which allows more optimisation but no derivative.

    A frozen graph on the CPU takes a ``precision`` of ``"bfloat16"`` or ``"int8"`` for its matmuls
    and convolutions. A layer that loses too much on the example stays wider, and ``explain()``
    gives each one's precision and error, so the example should be real data.

    On a GPU, ``cuda_graph`` captures the launches once for each shape, and then replays them.
    """
    # Importing the tracer takes seconds.
    from opbridge._compiler.exported import compile_exported
    from opbridge._compiler.options import Options

    options = Options(freeze, precision, cuda_graph)
    return cast(GraphModule, compile_exported(model, example_inputs, dynamic_shapes, options))
