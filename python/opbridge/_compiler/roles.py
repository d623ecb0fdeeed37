"""What each node of an FX graph is to the compiler."""

import enum
import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch._subclasses import FakeTensor

from opbridge._compiler.calls import DTYPES, read_call, torch_name
from opbridge._compiler.sizes import (
    SYMBOLIC,
    InexpressibleError,
    Json,
    expression,
    find_sources,
    plain_stride,
    translate,
)

aten = torch.ops.aten
_SIZE_QUERIES = (aten.sym_size, aten.sym_stride, aten.sym_numel, aten.sym_storage_offset)


class Role(enum.Enum):
    #: A step of a compiled graph, or one of such a step's results.
    NATIVE = enum.auto()
    #: Other strides over a root's memory. Whoever reads it makes it.
    VIEW = enum.auto()
    #: Arithmetic on sizes, likewise.
    NUMBER = enum.auto()
    #: Left to PyTorch. That includes the placeholders and the output.
    FOREIGN = enum.auto()


class Roles(dict[fx.Node, Role]):
    def __init__(self, graph: fx.Graph) -> None:
        self.sources = find_sources(graph.find_nodes(op="placeholder"))
        #: Where the compiled graphs run: the first GPU that any value is on, or else the CPU.
        self.device = _first_gpu(graph) or torch.device("cpu")
        #: For each call that is foreign, why.
        self.reasons: dict[fx.Node, str] = {}
        self._roots: dict[fx.Node, fx.Node] = {}
        self._checked: set[fx.Node] = set()
        for node in graph.nodes:
            try:
                self[node] = self._role(node) if node.op == "call_function" else Role.FOREIGN
            except InexpressibleError as reason:
                self[node], self.reasons[node] = Role.FOREIGN, str(reason)

    def root(self, node: fx.Node) -> fx.Node:
        """The node that owns this one's memory."""
        return self._roots.get(node, node)

    def is_expressible(self, node: fx.Node) -> bool:
        try:
            self._check_node(node)
        except InexpressibleError:
            return False
        return True

    def _role(self, node: fx.Node) -> Role:
        value = node.meta.get("val")
        first: Any = node.args[0] if node.args else None
        if node.target is operator.getitem:
            if self[first] is Role.VIEW:
                self._roots[node] = self.root(first)
            return self[first]
        if isinstance(value, (*SYMBOLIC, int, float)) and _reads_only_sizes(node):
            return Role.NUMBER

        if self.device.type == "cuda" and _handles_misplaced_seeds(node):
            raise InexpressibleError("tracing does not know the device of its random seeds")
        for item in _used_results(node):
            if item is not None:
                self._check_tensor(item)
        if value is None and node.users:
            raise InexpressibleError("its result was not traced")
        if isinstance(first, fx.Node) and _is_view(node):
            self._check_node(self.root(first))
            self._check_offsets(node, self.root(first))
            self._roots[node] = self.root(first)
            return Role.VIEW
        for operand in read_call(node, self._symbol).operands:
            self._check_node(operand)
        return Role.NATIVE

    def _symbol(self, symbol: Any) -> Json:
        if symbol not in self.sources:
            raise InexpressibleError("a size depends on the data")
        return 0

    def _check_node(self, node: fx.Node) -> None:
        if node not in self._checked:
            self._check_tensor(node.meta.get("val"))
            self._checked.add(node)

    def _check_tensor(self, value: Any) -> None:
        if not isinstance(value, FakeTensor):
            raise InexpressibleError("it takes or gives something other than plain tensors")
        is_lazy = value.is_conj() or value.is_neg()
        if value.layout != torch.strided or value.is_nested or is_lazy:
            raise InexpressibleError("a tensor is not plain and strided")
        if value.device != self.device or torch_name(value.dtype) not in DTYPES:
            raise InexpressibleError(f"a tensor is {value.dtype} on {value.device}")
        for size in (*value.shape, *map(plain_stride, value.stride())):
            translate(size, self._symbol)

    def _check_offsets(self, node: fx.Node, root: fx.Node) -> None:
        value, base = node.meta["val"], root.meta["val"]
        for view in value if isinstance(value, list | tuple) else [value]:
            translate(view_offset(view, base), self._symbol)
        # It may reach any part of the storage, of which the compiler knows only the tensor's.
        if node.target is aten.as_strided.default and self[root] is not Role.NATIVE:
            raise InexpressibleError("it depends on where its operand lies in memory")


def view_offset(view: Tensor, base: Tensor) -> Any:
    """From the start of ``base``, in the view's elements."""
    start = expression(base.storage_offset()) * base.itemsize / view.itemsize
    return (plain_stride(view.storage_offset()) - start).expand()


def _first_gpu(graph: fx.Graph) -> torch.device | None:
    values = (node.meta.get("val") for node in graph.nodes)
    return next((x.device for x in values if isinstance(x, Tensor) and x.is_cuda), None)


def _used_results(node: fx.Node) -> list[Any]:
    """Attention also gives numbers and seeds, which only its backward reads."""
    value = node.meta.get("val")
    if not isinstance(value, list | tuple):
        return [value]
    if all(user.target is operator.getitem for user in node.users):
        return [user.meta.get("val") for user in node.users]
    return list(value)


def _handles_misplaced_seeds(node: fx.Node) -> bool:
    """This attention leaves its seeds on the CPU, unless its stream is being captured."""
    name = getattr(node.target, "__name__", "")
    return "efficient_attention" in name and ("backward" in name or len(node.users) > 1)


def _reads_only_sizes(node: fx.Node) -> bool:
    if isinstance(node.target, OpOverload):
        return node.target.overloadpacket in _SIZE_QUERIES
    values = (given.meta.get("val") for given in node.all_input_nodes)
    return all(isinstance(value, (*SYMBOLIC, int, float)) for value in values)


def _is_view(node: fx.Node) -> bool:
    op = node.target
    if (
        not isinstance(op, OpOverload)
        or op._schema.is_mutable
        or op.namespace not in ("aten", "prims")
    ):
        return False
    unmarked = (aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes)
    return bool(op.is_view or op.overloadpacket in unmarked) and not op._can_decompose()
