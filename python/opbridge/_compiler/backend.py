"""``torch.compile(model, backend="opbridge")``, which PyTorch finds through an entry point."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition

from opbridge._compiler.decompositions import decompositions
from opbridge._compiler.roles import Roles
from opbridge._compiler.split import split


def _compile(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Any:
    compiled = split(module, Roles(module.graph), "torch.compile")
    return make_boxed_func(compiled.forward)


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Any:
    if options or mode not in (None, "default"):
        raise ValueError(f"opbridge: the backend has no {options or mode!r}. Leave it out.")
    # AOTAutograd takes the writes to inputs and buffers out of the graph, and makes them afterwards.
    return aot_autograd(
        fw_compiler=_compile,
        bw_compiler=_compile,
        partition_fn=min_cut_rematerialization_partition,
        decompositions=decompositions(),
    )(module, example_inputs)
