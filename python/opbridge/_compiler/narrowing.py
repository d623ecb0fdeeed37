"""Rewrites graphs so that their products take narrow factors, and their weights are narrow."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, fx

from opbridge._compiler.dense_layers import add_call
from opbridge._compiler.effects import has_effect
from opbridge._compiler.products import Identities, NarrowWeight, Product, transposed

aten = torch.ops.aten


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
            # A product of constants is folded, unless that would keep a weight's wide copy.
            is_folded = node in identities and not (product and product.has_weight)
            if product and product.key in self and not (is_folded or product.obstacle()):
                rewriter.narrow(product, self[product.key])
            elif node.target is aten.embedding.default and node not in identities:
                table: Any = node.args[0]
                shared = self.get(("dense", transposed(identities.get(table))))
                if shared is not None and shared.weight is not None:
                    rewriter.look_up_in(node, shared.weight)
        graph.eliminate_dead_code(lambda node: has_effect(node) or node.is_impure())
        return True


class _Rewriter:
    def __init__(self, graph: fx.Graph, constants: dict[fx.Node, Any]) -> None:
        self._graph, self._constants = graph, constants
        self._placeholders: dict[int, fx.Node] = {}

    def narrow(self, product: Product, choice: Choice) -> None:
        node, scales = product.node, None
        if choice.weight is not None:
            weight = self._constant(choice.weight.values, node)
            if product.kind == "dense":
                weight = add_call(node, aten.t.default, weight)
            node.update_arg(product.positions[1], weight)
            if choice.weight.scales is not None:
                scales = self._constant(choice.weight.scales, node)
                scales.meta["is_scales"] = True
        node.meta["precision"] = choice.dtype, scales

    def look_up_in(self, node: fx.Node, weight: NarrowWeight) -> None:
        """For a table that is also a layer's weight, which is then stored once."""
        indices = node.args[1]
        rows = add_call(node, aten.embedding.default, self._constant(weight.values, node), indices)
        rows = add_call(node, aten._to_copy.default, rows, dtype=torch.float32)
        if weight.scales is not None:
            column = add_call(node, aten.unsqueeze.default, self._constant(weight.scales, node), 1)
            scales = add_call(node, aten.embedding.default, column, indices)
            rows = add_call(node, aten.mul.Tensor, rows, scales)
        if (dtype := node.meta["val"].dtype) is not torch.float32:
            rows = add_call(node, aten._to_copy.default, rows, dtype=dtype)
        node.replace_all_uses_with(rows)

    def _constant(self, tensor: Tensor, reader: fx.Node) -> fx.Node:
        if id(tensor) not in self._placeholders:
            with self._graph.inserting_before(next(iter(self._graph.nodes))):
                node = self._graph.placeholder(f"narrow_{len(self._placeholders)}")
            node.meta["val"] = reader.meta["val"].new_empty(tensor.shape, dtype=tensor.dtype)
            self._placeholders[id(tensor)], self._constants[node] = node, tensor
        return self._placeholders[id(tensor)]
