"""An exported model's calls as one list, with its ``no_grad`` and ``autocast`` blocks opened."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

_higher_order = torch.ops.higher_order


def inline_blocks(module: fx.GraphModule) -> fx.Graph:
    """For reading only. A call's ``meta`` has the settings of the blocks that it was in.

    Those are ``"grad"``, which is absent outside any, and ``"autocast"``. A subgraph that stays,
    such as a branch of ``torch.cond``, has its text as ``"code"``.
    """
    graph = fx.Graph()
    inputs = [graph.node_copy(node) for node in module.graph.find_nodes(op="placeholder")]
    for copy, node in zip(inputs, module.graph.nodes, strict=False):
        copy.name = node.name  # A new graph would rename one such as `input`.
    graph.output(_inline(graph, module, inputs, {"autocast": ()}))
    return graph


def _inline(
    graph: fx.Graph, module: fx.GraphModule, inputs: Sequence[Any], settings: dict[str, Any]
) -> Any:
    copies = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node in module.graph.nodes:
        if node.op in ("placeholder", "output"):
            continue
        args: Any = fx.map_arg(node.args, copies.__getitem__)
        if node.target is _higher_order.wrap_with_set_grad_enabled:
            block = getattr(module, args[1].target)
            copies[node] = _inline(graph, block, args[2:], settings | {"grad": args[0]})
        elif node.target is _higher_order.wrap_with_autocast:
            block, casts = getattr(module, args[4].target), (*settings["autocast"], args[:3])
            copies[node] = _inline(graph, block, args[5:], settings | {"autocast": casts})
        elif node.target is operator.getitem and not isinstance(args[0], fx.Node):
            copies[node] = args[0][args[1]]
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].meta.update(settings)
            if node.op == "get_attr":
                copies[node].meta["code"] = _code(getattr(module, node.target))
    return fx.map_arg(module.graph.output_node().args[0], copies.__getitem__)


def _code(attribute: Any) -> str:
    if not isinstance(attribute, fx.GraphModule):
        return repr(attribute)
    return "".join(getattr(part, "code", "") for part in attribute.modules())
