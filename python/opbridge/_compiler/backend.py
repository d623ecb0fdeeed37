"""``torch.compile(model, backend="opbridge")``, which PyTorch finds through an entry point."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config as functorch_config
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition

from opbridge._compiler.decompositions import decompositions
from opbridge._compiler.effects import unwrap_effects
from opbridge._compiler.roles import Roles
from opbridge._compiler.split import split
from opbridge._compiler.written_views import views_as_copies, writes_a_list


def _compile(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    name: str,
    default_dtype: torch.dtype,
    cuda_graph: bool,
) -> Any:
    unwrap_effects(module.graph)
    compiled = split(module, Roles(module.graph, default_dtype, cuda_graph), name)
    return make_boxed_func(compiled.forward)


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
    name: str | None = None,
) -> Any:
    unknown = dict(options or {})
    cuda_graph = bool(unknown.pop("cuda_graph", mode == "reduce-overhead"))
    if unknown or mode not in (None, "default", "reduce-overhead"):
        raise ValueError(
            f"opbridge: the backend has no {unknown or mode!r}. Its one option is 'cuda_graph'."
        )
    # The backward is traced now, but compiled when it first runs.
    compiler = functools.partial(
        _compile,
        name=name or "torch.compile",
        default_dtype=torch.get_default_dtype(),
        cuda_graph=cuda_graph,
    )
    differentiate = aot_autograd(
        fw_compiler=compiler,
        bw_compiler=compiler,
        partition_fn=min_cut_rematerialization_partition,
        decompositions=decompositions(),
        # The writes to inputs and buffers that autograd need not see then stay in the graph.
        keep_inference_input_mutations=True,
    )
    # It merges inputs that overlap, and would then replay a returned view from the wrong one.
    settings = {"view_replay_for_aliased_outputs": False} if _share_memory(example_inputs) else {}
    # A pointwise value that only a matmul of the backward reads is computed again, and not saved.
    settings["ban_recompute_materialized_backward"] = False
    is_offset = any(x.storage_offset() != 0 for x in _stored(example_inputs))
    as_copies = is_offset or any(map(writes_a_list, module.graph.nodes))
    with functorch_config.patch(settings), views_as_copies(as_copies):
        return differentiate(module, example_inputs)


def _stored(inputs: Sequence[Any]) -> list[Tensor]:
    return [x for x in inputs if isinstance(x, Tensor) and torch._C._has_storage(x)]


def _share_memory(inputs: Sequence[Any]) -> bool:
    tensors = _stored(inputs)
    return len({x.untyped_storage()._cdata for x in tensors}) < len(tensors)
