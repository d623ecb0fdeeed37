"""Rewrites products with a constant matrix as dense layers, whose weights can be narrow."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from opbridge._compiler.products import Identities

aten = torch.ops.aten
_SAME_START = (
    aten.expand.default,
    aten.view.default,
    aten._unsafe_view.default,
    aten.unsqueeze.default,
)


def make_dense_layers(graph: fx.Graph, constants: Mapping[fx.Node, Any]) -> None:
    identities = Identities(graph, constants)
    rewrites = {
        aten.bmm.default: _from_batch,
        aten.mm.default: _from_left,
        aten.mv.default: _from_left,
    }
    for node in list(graph.nodes):
        if node.target in rewrites and node not in identities:
            layer = rewrites[node.target](node, identities)
            if layer is not None:
                node.replace_all_uses_with(layer)
                graph.erase_node(node)


def _from_left(node: Any, identities: Identities) -> fx.Node | None:
    """``w @ x`` is ``(x.T @ w.T).T``."""
    weight, data = node.args
    if weight not in identities:
        return None
    is_vector = node.target is aten.mv.default
    rows = (
        add_call(node, aten.unsqueeze.default, data, 0)
        if is_vector
        else add_call(node, aten.t.default, data)
    )
    result = add_call(node, aten.mm.default, rows, add_call(node, aten.t.default, weight))
    if is_vector:
        return add_call(node, aten.view.default, result, [-1])
    return _contiguous(node, add_call(node, aten.t.default, result))


def _from_batch(node: Any, identities: Identities) -> fx.Node | None:
    """``matmul`` and ``einsum`` may give a batch of products that all have the same matrix."""
    data, batch = node.args
    traced = batch.meta["val"]
    repeats = statically_known_true(traced.stride(0) == 0) or statically_known_true(
        traced.shape[0] == 1
    )
    if not repeats or statically_known_true(traced.numel() == 0):
        return None
    weight = _matrix_behind(batch, identities)
    if weight is None and batch in identities:
        weight = add_call(node, aten.select.int, batch, 0, 0)
    if weight is None:
        return None
    depth, width = weight.meta["val"].shape
    rows = add_call(node, aten.view.default, _contiguous(node, data), [-1, depth])
    sizes = [add_call(node, aten.sym_size.int, data, axis) for axis in (0, 1)]
    return add_call(
        node, aten.view.default, add_call(node, aten.mm.default, rows, weight), [*sizes, width]
    )


def _matrix_behind(batch: Any, identities: Identities) -> Any:
    """The constant of which each item of ``batch`` is a view, if there is one."""
    traced, source = batch.meta["val"], batch
    while source.target in _SAME_START and source.meta["val"].dim() != 2:
        source = source.args[0]
    matrix = source.meta["val"]
    if source not in identities or matrix.dim() != 2:
        return None
    sizes = zip(
        (*traced.shape[1:], *traced.stride()[1:]), (*matrix.shape, *matrix.stride()), strict=True
    )
    return source if all(statically_known_true(a == b) for a, b in sizes) else None


def _contiguous(reader: fx.Node, x: fx.Node) -> fx.Node:
    return add_call(reader, aten.clone.default, x, memory_format=torch.contiguous_format)


def add_call(reader: fx.Node, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """A new node, before ``reader`` and in its module."""
    with reader.graph.inserting_before(reader):
        node = reader.graph.call_function(op, args, kwargs)
    with torch.autocast("cpu", enabled=False):
        node.meta["val"] = op(*fx.map_arg(args, lambda each: each.meta["val"]), **kwargs)
    node.meta["nn_module_stack"] = reader.meta.get("nn_module_stack", {})
    return node
