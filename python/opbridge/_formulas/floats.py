"""Makes a graph take its free floats as 0-dim tensors, so that one kernel serves all their values.

    y = mul(x, 2 * k)      becomes      y = mul(x, twice_k)

The caller computes ``2 * k`` in float64, as Python would. A float that an op takes in no other way
than as a number is fixed to its value, and the trace then holds for that value alone.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch._decomp import get_decompositions
from torch.utils import _pytree as pytree

from opbridge._compiler.calls import named_arguments
from opbridge._compiler.sizes import InexpressibleError, expression
from opbridge._formulas.symbols import Symbols
from opbridge._formulas.trace import Tokens

aten = torch.ops.aten

#: Each computes in its operands' common dtype, and has an overload that takes only tensors.
_ARITHMETIC = {
    getattr(aten, name): getattr(aten, name).Tensor
    for name in "add sub mul div eq ne lt le gt ge remainder fmod clamp clamp_min clamp_max".split()  # noqa: SIM905
} | {aten.pow: aten.pow.Tensor_Tensor}
#: Each gives a tensor that is full of one of its arguments.
_FILLS = (aten.full, aten.full_like, aten.new_full, aten.scalar_tensor, aten.fill)


def _has_free_float(values: Any) -> bool:
    return any(isinstance(each, torch.SymFloat) for each in pytree.tree_leaves(values))


def _only_for_free_floats(formula: Callable[..., Any], other: Any) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        if _has_free_float((args, kwargs)):
            return formula(*args, **kwargs)
        return NotImplemented if other is None else other(*args, **kwargs)

    return run


def _without_alpha(op: Any) -> Callable[..., Any]:
    def run(x: Tensor, other: Any, alpha: Any = 1) -> Any:
        return op(x, other * alpha) if isinstance(alpha, torch.SymFloat) else NotImplemented

    return run


def with_float_formulas(table: dict[Any, Any]) -> dict[Any, Any]:
    """Adds to the decompositions what brings more ops down to those that this file knows."""
    formulas: dict[Any, Any] = get_decompositions([aten.hardtanh, aten.leaky_relu])
    formulas[aten.masked_fill.Scalar] = lambda x, mask, value: torch.where(
        mask, x.new_full((), value), x
    )
    formulas[aten.rsub.Scalar] = lambda x, other, alpha=1: (
        (-x if alpha == 1 else x * -alpha) + other
    )
    for packet in aten.add, aten.sub:
        formulas |= dict.fromkeys((packet.Tensor, packet.Scalar), _without_alpha(packet.Tensor))
    return table | {op: _only_for_free_floats(each, table.get(op)) for op, each in formulas.items()}


class FloatInputs:
    def __init__(self, graph: fx.Graph, symbols: Symbols, device: torch.device) -> None:
        self._graph, self._symbols, self._device = graph, symbols, device
        self._nodes: dict[Any, fx.Node] = {}
        #: The new placeholders, and how each one's value is computed.
        self.tokens: dict[fx.Node, Tokens] = {}
        for node in list(graph.nodes):
            if isinstance(node.target, torch._ops.OpOverload) and any(_floats_of(node)):
                with graph.inserting_before(node), symbols.mode:
                    self._rewrite(node)

    def _rewrite(self, node: fx.Node) -> None:
        packet = getattr(node.target, "overloadpacket", None)
        arguments = named_arguments(node)
        try:
            if packet in _ARITHMETIC and not node.kwargs and "alpha" not in arguments:
                result = self._arithmetic(node, _ARITHMETIC[packet])
            elif packet in _FILLS and node.meta["val"].is_floating_point():
                result = self._fill(node)
            else:
                raise InexpressibleError
        except InexpressibleError:
            for each in _floats_of(node):
                node.replace_input_with(each, float(each.meta["val"]))  # type: ignore[arg-type]
            return
        node.replace_all_uses_with(result)
        self._graph.erase_node(node)

    def _arithmetic(self, node: fx.Node, op: Any) -> fx.Node:
        values: Any = fx.map_arg(node.args, lambda each: each.meta["val"])
        tensor = next(each for each in values if isinstance(each, Tensor))
        common = torch.result_type(tensor, 1.0)
        if common.is_complex or tensor.device != self._device:
            raise InexpressibleError
        # Eager mode compares in the narrow type, but computes from the number's full digits.
        compares = node.meta["val"].dtype is torch.bool
        wide = common if compares else torch.promote_types(common, torch.float32)
        operands = [None if each is None else self._tensor(each, wide) for each in node.args]
        return self._like(self._call(op, *operands), node)

    def _fill(self, node: fx.Node) -> fx.Node:
        wanted = node.meta["val"]
        if wanted.device != self._device:
            raise InexpressibleError
        value = self._tensor(next(_floats_of(node)), wanted.dtype)
        node_of_zeros = self._graph.node_copy(node)
        node_of_zeros.replace_input_with(next(_floats_of(node)), 0.0)  # type: ignore[arg-type]
        return self._call(aten.copy.default, node_of_zeros, value)

    def _tensor(self, operand: Any, dtype: torch.dtype) -> fx.Node:
        value = operand.meta["val"] if isinstance(operand, fx.Node) else operand
        if isinstance(value, torch.SymFloat):
            operand = self._input(expression(value), torch.promote_types(dtype, torch.float32))
        elif not isinstance(value, Tensor):
            return self._call(aten.scalar_tensor.default, operand, dtype=dtype, device=self._device)
        return self._converted(operand, dtype)

    def _input(self, term: Any, dtype: torch.dtype) -> fx.Node:
        if (term, dtype) not in self._nodes:
            tokens = self._symbols.tokens(term)
            with self._graph.inserting_before(None):
                node = self._nodes[term, dtype] = self._graph.placeholder(
                    f"float_{len(self._nodes)}"
                )
            node.meta["val"] = torch.empty((), dtype=dtype, device=self._device)
            self.tokens[node] = tokens
        return self._nodes[term, dtype]

    def _like(self, result: fx.Node, old: fx.Node) -> fx.Node:
        """Later views count on the old strides."""
        result = self._converted(result, old.meta["val"].dtype)
        result.meta["val"] = old.meta["val"]
        return result

    def _converted(self, node: fx.Node, dtype: torch.dtype) -> fx.Node:
        return (
            node
            if node.meta["val"].dtype is dtype
            else self._call(aten._to_copy.default, node, dtype=dtype)
        )

    def _call(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        node = self._graph.call_function(op, args, kwargs)
        node.meta["val"] = op(*fx.map_arg(args, lambda each: each.meta["val"]), **kwargs)
        return node


def _floats_of(node: fx.Node) -> Iterator[fx.Node]:
    return (
        each for each in node.all_input_nodes if isinstance(each.meta.get("val"), torch.SymFloat)
    )
