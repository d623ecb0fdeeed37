"""The matmuls, convolutions and attention of a graph, and what they give with narrow factors."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch.fx.experimental.symbolic_shapes import statically_known_true

from opbridge._compiler.calls import draws_at_random
from opbridge._compiler.effects import has_effect
from opbridge._compiler.faithful import place_of

aten = torch.ops.aten
#: Each op's kind, and the positions of its factors. A layer's weight is the second.
_PRODUCTS: dict[Any, tuple[str, tuple[int, ...]]] = {
    aten.mm.default: ("dense", (0, 1)),
    aten.addmm.default: ("dense", (1, 2)),
    aten.convolution.default: ("convolution", (0, 1)),
    aten.bmm.default: ("batch_matmul", (0, 1)),
    aten._scaled_dot_product_flash_attention_for_cpu.default: ("attention", (0, 1, 2)),
}
#: Up to this many rows, the int8 kernels do not quantise them.
_MOST_FLOAT_ROWS = 2
_LEAST_TERMS = 8


class Identities(dict[fx.Node, Hashable]):
    """For each tensor that depends on constants alone, a key that is the same in every trace."""

    def __init__(self, graph: fx.Graph, constants: Mapping[fx.Node, Any]) -> None:
        for node in graph.nodes:
            if isinstance(constants.get(node), Tensor):
                self[node] = place_of(constants[node])
            elif _is_plain_call(node) and all(each in self for each in node.all_input_nodes):
                self[node] = self._identity(node)

    def _identity(self, node: fx.Node) -> Hashable:
        if node.target in (aten.t.default, aten.permute.default) and _turns_a_matrix(node):
            return transposed(self[node.all_input_nodes[0]])
        # A hash stands for each operand, so that a long chain of calls gives no long key.
        return node.target, repr(fx.map_arg((node.args, node.kwargs), lambda x: hash(self[x])))


def transposed(identity: Hashable) -> Hashable:
    return "transposed", identity


def _turns_a_matrix(node: fx.Node) -> bool:
    return node.meta["val"].dim() == 2 and node.args[1:] in ((), ([1, 0],))


def _is_plain_call(node: fx.Node) -> bool:
    is_aten = isinstance(node.target, OpOverload) and node.target.namespace in ("aten", "prims")
    is_item = getattr(node.target, "__name__", "") == "getitem"
    return (is_aten or is_item) and not draws_at_random(node) and not has_effect(node)


@dataclasses.dataclass(frozen=True)
class NarrowWeight:
    #: Compact. A layer's has its channels along the first axis.
    values: Tensor
    #: One for each channel of an int8 weight.
    scales: Tensor | None = None

    @classmethod
    def of(cls, weight: Tensor, dtype: torch.dtype) -> "NarrowWeight":
        if dtype is torch.bfloat16:
            return cls(weight.to(dtype).contiguous())
        weight = weight.float()
        scales = weight.abs().amax(1) / 127
        steps = weight / torch.where(scales == 0, 1, scales)[:, None]
        return cls(steps.round_().clamp_(-127, 127).to(dtype).contiguous(), scales)

    def widened(self) -> Tensor:
        wide = self.values.float()
        return wide if self.scales is None else wide.mul_(self.scales[:, None])


@dataclasses.dataclass(frozen=True)
class Product:
    node: fx.Node
    kind: str
    positions: tuple[int, ...]
    #: Equal for products that must have one precision, in any trace: those with the same weight.
    key: Hashable
    has_weight: bool

    @classmethod
    def of(cls, node: fx.Node, identities: Identities) -> "Product | None":
        if node.target not in _PRODUCTS:
            return None
        kind, positions = _PRODUCTS[node.target]
        second: Any = node.args[positions[1]]
        if kind != "attention" and second in identities:
            return cls(node, kind, positions, (kind, identities[second]), True)
        paths = tuple(path for path, _ in node.meta.get("nn_module_stack", {}).values())
        return cls(node, kind, positions, (kind, paths), False)

    def _traced(self, factor: int) -> Tensor:
        given: Any = self.node.args[self.positions[factor]]
        return given.meta["val"]  # type: ignore[no-any-return]

    @property
    def dtype(self) -> torch.dtype:
        return self._traced(0).dtype

    def obstacle(self) -> str | None:
        """Why it keeps its own dtype at every precision."""
        weight = self._traced(1)
        if self.dtype not in (torch.float32, torch.bfloat16):
            return "only float32 and bfloat16 are made narrower"
        if self.has_weight and weight.numel() == 0:
            return "it is empty"
        if self.kind == "convolution":
            if not self.has_weight or self.node.args[6]:
                return "it is transposed, or its weight is not constant"
            return "it has groups" if self.node.args[8] != 1 else None
        # There is no time to gain, and such a product often makes angles of positions.
        is_short = statically_known_true(self._traced(0).shape[-1] < _LEAST_TERMS)
        return f"its sums have under {_LEAST_TERMS} terms" if is_short else None

    def dtypes_from(self, narrowest: torch.dtype) -> list[torch.dtype]:
        """The narrow dtypes that it can take, from the narrowest up."""
        takes_bytes = narrowest is torch.int8 and self.kind == "dense" and self.has_weight
        dtypes = [torch.int8] * takes_bytes + [torch.bfloat16] * (self.dtype is torch.float32)
        return [] if self.obstacle() else dtypes

    def narrow_weight(self, args: Any, dtype: torch.dtype) -> NarrowWeight:
        weight = args[self.positions[1]]
        return NarrowWeight.of(weight.t() if self.kind == "dense" else weight, dtype)

    def emulate(self, args: Any, kwargs: Any, dtype: torch.dtype) -> Any:
        """What the kernels give, but for the order of their sums."""
        args = list(args)
        if dtype is torch.bfloat16:
            for at in self.positions:
                args[at] = args[at].to(dtype).to(self.dtype)
            return self.node.target(*args, **kwargs)  # type: ignore[operator]
        data, weight = self.positions
        args[weight] = self.narrow_weight(args, dtype).widened().t()
        args = [x.float() if isinstance(x, Tensor) else x for x in args]
        if not statically_known_true(self._traced(0).shape[0] <= _MOST_FLOAT_ROWS):
            args[data] = _quantized_rows(args[data])
        return self.node.target(*args, **kwargs).to(self.dtype)  # type: ignore[operator]


def _quantized_rows(x: Tensor) -> Tensor:
    low, high = x.amin(1, keepdim=True).clamp(max=0), x.amax(1, keepdim=True).clamp(min=0)
    step = (high - low) / 255
    zero = (-low / step).round()
    rounded = ((x / step).round() + zero).clamp(0, 255).sub(zero) * step
    return torch.where(step.isfinite() & (step > 0), rounded, x)
