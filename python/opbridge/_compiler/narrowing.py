"""Rewrites graphs so that their products take narrow factors, and their weights are narrow."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from opbridge._compiler.effects import has_effect
from opbridge._compiler.products import Identities, NarrowWeight, Product, transposed

aten = torch.ops.aten
_SAME_START = (
    aten.expand.default,
    aten.view.default,
    aten._unsafe_view.default,
    aten.unsqueeze.default,
)


@dataclasses.dataclass(frozen=True)
class Choice:
    dtype: torch.dtype
    weight: NarrowWeight | None


class Narrowing(dict[Hashable, Choice]):
    """By the products' keys. A product that has no choice stays as it is."""

    def apply(self, graph: fx.Graph, constants: dict[fx.Node, Any]) -> bool:
        """Adds the new placeholders to ``constants``. False if there is nothing to do."""
        if not self:
            return False
        identities, rewriter = Identities(graph, constants), _Rewriter(graph, constants)
        for node in list(graph.nodes):
            product = Product.of(node, identities)
            if product is not None and product.key in self and not product.obstacle():
                rewriter.narrow(product, self[product.key])
            elif node.target is aten.embedding.default and node not in identities:
                table: Any = node.args[0]
                shared = self.get(("dense", transposed(identities.get(table))))
                if shared is not None and shared.weight is not None:
                    rewriter.look_up_in(node, shared.weight)
        graph.eliminate_dead_code(lambda node: has_effect(node) or node.is_impure())
        return True


def fold_batches(graph: fx.Graph, constants: Mapping[fx.Node, Any]) -> None:
    """Makes a dense layer of each batch of products with one constant, as ``matmul`` may give."""
    identities = Identities(graph, constants)
    for node in graph.find_nodes(op="call_function", target=aten.bmm.default):
        data, weight = node.args[0], _repeated_matrix(node.args[1], identities)
        if weight is None or node in identities:
            continue
        rows = _call(node, aten.clone.default, data, memory_format=torch.contiguous_format)
        rows = _call(node, aten.view.default, rows, [-1, weight.meta["val"].shape[0]])
        result = _call(node, aten.mm.default, rows, weight)
        sizes = [_call(node, aten.sym_size.int, data, axis) for axis in (0, 1)]
        shape = [*sizes, weight.meta["val"].shape[1]]
        node.replace_all_uses_with(_call(node, aten.view.default, result, shape))
        graph.erase_node(node)


def _repeated_matrix(batch: Any, identities: Identities) -> Any:
    """The constant of which each item of ``batch`` is a view, if there is one."""
    traced, source = batch.meta["val"], batch
    while source.target in _SAME_START and source.meta["val"].dim() != 2:
        source = source.args[0]
    matrix = source.meta["val"]
    if source not in identities or matrix.dim() != 2 or matrix.numel() == 0:
        return None
    sizes = zip(
        (*traced.shape[1:], *traced.stride()[1:]), (*matrix.shape, *matrix.stride()), strict=True
    )
    repeats = statically_known_true(traced.stride(0) == 0) or statically_known_true(
        traced.shape[0] == 1
    )
    return source if repeats and all(statically_known_true(a == b) for a, b in sizes) else None


def _call(reader: fx.Node, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """A new node, before ``reader`` and in its module."""
    with reader.graph.inserting_before(reader):
        node = reader.graph.call_function(op, args, kwargs)
    with torch.autocast("cpu", enabled=False):
        node.meta["val"] = op(*fx.map_arg(args, lambda each: each.meta["val"]), **kwargs)
    node.meta["nn_module_stack"] = reader.meta.get("nn_module_stack", {})
    return node


class _Rewriter:
    def __init__(self, graph: fx.Graph, constants: dict[fx.Node, Any]) -> None:
        self._graph, self._constants = graph, constants
        self._placeholders: dict[int, fx.Node] = {}

    def narrow(self, product: Product, choice: Choice) -> None:
        node, scales = product.node, None
        if choice.weight is not None:
            weight = self._constant(choice.weight.values, node)
            if product.kind == "dense":
                weight = _call(node, aten.t.default, weight)
            node.update_arg(product.positions[1], weight)
            if choice.weight.scales is not None:
                scales = self._constant(choice.weight.scales, node)
                scales.meta["is_scales"] = True
        node.meta["precision"] = choice.dtype, scales

    def look_up_in(self, node: fx.Node, weight: NarrowWeight) -> None:
        """For a table that is also a layer's weight, which is then stored once."""
        indices = node.args[1]
        rows = _call(node, aten.embedding.default, self._constant(weight.values, node), indices)
        rows = _call(node, aten._to_copy.default, rows, dtype=torch.float32)
        if weight.scales is not None:
            column = _call(node, aten.unsqueeze.default, self._constant(weight.scales, node), 1)
            scales = _call(node, aten.embedding.default, column, indices)
            rows = _call(node, aten.mul.Tensor, rows, scales)
        if (dtype := node.meta["val"].dtype) is not torch.float32:
            rows = _call(node, aten._to_copy.default, rows, dtype=dtype)
        node.replace_all_uses_with(rows)

    def _constant(self, tensor: Tensor, reader: fx.Node) -> fx.Node:
        if id(tensor) not in self._placeholders:
            with self._graph.inserting_before(next(iter(self._graph.nodes))):
                node = self._graph.placeholder(f"narrow_{len(self._placeholders)}")
            node.meta["val"] = reader.meta["val"].new_empty(tensor.shape, dtype=tensor.dtype)
            self._placeholders[id(tensor)], self._constants[node] = node, tensor
        return self._placeholders[id(tensor)]
