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
    InexpressibleError,
    Json,
    expression,
    find_sources,
    plain_step,
    reads_only_sizes,
    translate,
)
from opbridge._formulas.dependencies import hook

aten = torch.ops.aten
#: A collective's result is still being written, and its wait knows that work by the storage.
_COLLECTIVES = ("_c10d_functional", "c10d", "_dtensor", "symm_mem")
#: Their fake kernels are right about this many results, but not those that only a backward reads.
_TRUE_RESULTS = {"aten::_embedding_bag": 1, "aten::mkldnn_rnn_layer": 3}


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
    def __init__(
        self, graph: fx.Graph, default_dtype: torch.dtype | None = None, cuda_graph: bool = False
    ) -> None:
        #: PyTorch's, when the graph was traced.
        self.default_dtype = default_dtype or torch.get_default_dtype()
        self.sources = find_sources(graph.find_nodes(op="placeholder"))
        #: Where the compiled graphs run: the first GPU that any value is on, or else the CPU.
        self.device = _first_gpu(graph) or torch.device("cpu")
        #: Whether they are captured. A model on a GPU may have parts that are all on the CPU.
        self.cuda_graph = cuda_graph and self.device.type == "cuda"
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
        if reads_only_sizes(node):
            return Role.NUMBER

        name = node.target.name() if isinstance(node.target, OpOverload) else ""
        if name.startswith(_COLLECTIVES):
            raise InexpressibleError("it works with other processes")
        if _has_untrue_results(name, node):
            raise InexpressibleError("tracing does not know the results that its backward reads")
        if (
            self.device.type == "cuda"
            and "efficient_attention" in name
            and _handles_side_results(node)
        ):
            # It leaves them on the CPU, unless its stream is being captured.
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
        call = read_call(node, self._symbol)
        if _needs_python(call.op.name(), self.device):
            raise InexpressibleError(
                f"the kernel of {call.op.name()} is a Python function, which no bundle can hold"
            )
        if self.cuda_graph and torch.Tag.cudagraph_unsafe in call.op.tags:
            raise InexpressibleError(f"{call.op.name()} is tagged cudagraph_unsafe")
        for operand in call.operands:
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
        for size in (*value.shape, *value.stride()):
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
    return expression(
        plain_step((expression(view.storage_offset()) - start).expand(), base)
    ).expand()


def _needs_python(op: str, device: torch.device) -> bool:
    facts = hook("arguments").definitions.get(hook("arguments").public_names.get(op))
    return facts is not None and bool(facts["in_python"][device.type == "cuda"])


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


def _has_untrue_results(name: str, node: fx.Node) -> bool:
    listed = (count for start, count in _TRUE_RESULTS.items() if name.startswith(start))
    return any(_handles_side_results(node, count) for count in listed)


def _handles_side_results(node: fx.Node, count: int = 1) -> bool:
    """Whether the call is a backward, or gives more than its first ``count`` results to another."""
    picked = (user.args[1] if user.target is operator.getitem else None for user in node.users)
    return "backward" in str(node.target) or any(at not in range(count) for at in picked)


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
