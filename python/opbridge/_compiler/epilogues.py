"""Hands an activation to the cuBLASLt matmul before it, which then writes its result once.

Only GELU in its tanh form is handed over, and only in 16 bits, where the library's approximation is
within the rounding. ReLU never is, here or to cuDNN: neither library promises to keep a NaN.
"""

from typing import Any

import torch
from torch import fx

aten = torch.ops.aten


def _dense_layer_before(node: fx.Node) -> fx.Node | None:
    """One whose result reaches `node` alone, whole and in order."""
    source: Any = node.args[0]
    while len(source.users) == 1 and source.target in (
        aten.view.default,
        aten._unsafe_view.default,
    ):
        source = source.args[0]
    if len(source.users) != 1 or source.target is not aten.addmm.default or source.kwargs:
        return None
    result, bias = source.meta["val"], source.args[0].meta["val"]
    fits = result.is_cuda and result.dtype in (torch.float16, torch.bfloat16) and bias.dim() == 1
    return source if fits else None


def fuse_epilogues(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.gelu.default):
        dense = _dense_layer_before(node) if node.kwargs.get("approximate") == "tanh" else None
        if dense is None:
            continue
        with graph.inserting_after(dense):
            fused = graph.call_function(
                aten._addmm_activation.default, dense.args, {"use_gelu": True}
            )
        dense.replace_all_uses_with(fused, propagate_meta=True)
        node.replace_all_uses_with(node.all_input_nodes[0])
        graph.erase_node(node)
        graph.erase_node(dense)
