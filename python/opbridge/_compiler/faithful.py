"""Makes a trace show the calls that PyTorch would pass over, and notes those that it cannot."""

import dataclasses
import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import (
    has_free_unbacked_symbols,
    statically_known_true,
    sym_eq,
)
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from opbridge._compiler.sizes import SYMBOLIC

aten = torch.ops.aten

_STRIDE_READERS = (Tensor.is_contiguous, Tensor.stride, Tensor.dim_order)
_IN_PLACE = re.compile(r".*[^_]_|__(setitem|iand|ior|ixor|ilshift|irshift)__")
_VALUE_READERS = (
    *(Tensor.__bool__, Tensor.__complex__, Tensor.__float__, Tensor.__index__, Tensor.__int__),
    *(Tensor.__array__, Tensor.item, Tensor.numpy, Tensor.tolist, aten.item.default),
    *(Tensor.allclose, Tensor.equal, Tensor.is_nonzero, torch.allclose, torch.equal),
)


@dataclasses.dataclass
class Noticed:
    """What the model's code did that its graph does not show."""

    reads_strides: bool = False
    reads_offsets: bool = False
    #: The real tensors whose values it read into Python, by their ids.
    read_values: dict[int, Tensor] = dataclasses.field(default_factory=dict)
    #: The parameters that it used but does not own, as in a closure.
    captured: dict[Hashable, Tensor] = dataclasses.field(default_factory=dict)
    #: The ids of the buffers that it also reached by another way, as through a cache object.
    aliased: set[int] = dataclasses.field(default_factory=set)
    #: The Python state that it changed, as ``Snapshot.restore`` gives it.
    changes: dict[int, Hashable] = dataclasses.field(default_factory=dict)
    #: Whether it calls ``torch.autograd.grad``, or a transform that differentiates.
    differentiates: bool = False
    #: If so, the ids of the buffers to which it gave no history, which its graph does not tell.
    without_history: set[int] = dataclasses.field(default_factory=set)
    #: The NumPy arrays that it holds.
    arrays: list[Any] = dataclasses.field(default_factory=list)

    def holds_in_array(self, x: Tensor) -> bool:
        starts = ((each.ctypes.data, each.nbytes) for each in self.arrays)
        return any(0 <= x.data_ptr() - start < size for start, size in starts)

    def original(self, constant: Any) -> Any:
        """Export keeps only the ``.data`` of a captured parameter, which would go stale."""
        return self.captured.get(place_of(constant), constant) if _is_real(constant) else constant


class DifferentiatesError(BaseException):
    """The model must be traced in another way. No handler in its own code may take this."""


class OutsideWriteError(RuntimeError):
    """The model changes something that is neither an argument nor one of its own buffers."""


class Faithful(TorchFunctionMode):
    def __init__(self, name: str, noticed: Noticed, stand_ins: Mapping[int, Tensor]) -> None:
        """``stand_ins`` has what export has put in the place of each buffer, by the buffer's id."""
        super().__init__()
        self._name, self._noticed, self._stand_ins = name, noticed, stand_ins
        #: By id, each tensor that was computed from real ones, and those.
        self._derived: dict[int, tuple[Tensor, dict[int, Tensor]]] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # Inside torch.cond and its kind.
            return func(*args, **kwargs)
        leaves = pytree.arg_tree_leaves(*args, **kwargs)
        if not self._noticed.differentiates and (
            func is torch.autograd.grad or any(map(_is_tracked, leaves))
        ):
            raise DifferentiatesError
        if aliased := self._stand_ins.keys() & map(id, leaves):
            # Export would take it for a second tensor, which does not see the first one's writes.
            self._noticed.aliased |= aliased
            args, kwargs = pytree.tree_map(lambda x: self._stand_ins.get(id(x), x), (args, kwargs))
            leaves = pytree.arg_tree_leaves(*args, **kwargs)
        # The tracer would make such a write on the real tensor.
        if any(map(_is_real, _written(func, args, kwargs))):
            raise OutsideWriteError(
                f"{self._name}: it writes a tensor that is neither an argument nor one of its own "
                "buffers. Make it an argument, a buffer, or a buffer of a submodule."
            )
        sources = self._notice(func, leaves)
        result = self._call(func, args, kwargs)
        for y in pytree.tree_leaves(result) if sources else []:
            if isinstance(y, Tensor):
                self._derived[id(y)] = y, sources
            elif func in _VALUE_READERS and not isinstance(y, SYMBOLIC):
                self._noticed.read_values |= sources
        return result

    def _call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func is Tensor.contiguous or (func is Tensor.to and "memory_format" in kwargs):
            # Where these return their operand, the tracer would take it for the result.
            func = aten.contiguous.default if func is Tensor.contiguous else func
            args = aten.alias.default(args[0]), *args[1:]
        elif func in (Tensor.squeeze, Tensor.squeeze_, torch.squeeze):
            self._check_squeeze(*args, **kwargs)
        elif func == Tensor.data.__get__:  # type: ignore[attr-defined]
            func = Tensor.detach
        elif func == Tensor.data.__set__:  # type: ignore[attr-defined]
            return self._check_new_data(*args)
        return func(*args, **kwargs)

    def _notice(self, func: Any, leaves: Sequence[Any]) -> dict[int, Tensor]:
        """Returns the real tensors that the operands are, or were computed from."""
        self._noticed.reads_strides |= func in _STRIDE_READERS
        self._noticed.reads_offsets |= func is Tensor.storage_offset
        sources: dict[int, Tensor] = {}
        for x in leaves:
            if id(x) in self._derived:
                sources |= self._derived[id(x)][1]
            elif _is_real(x):
                sources[id(x)] = x
            if _is_real(x) and isinstance(x, nn.Parameter):
                self._noticed.captured[place_of(x)] = x
        return sources

    def _check_squeeze(self, input: Tensor, *axes: Any, **named: Any) -> None:
        """Tracing keeps an axis whose length depends on the data, even if that turns out as 1."""
        for axis in pytree.tree_leaves([axes, named]) or range(input.dim()):
            if input.dim() and has_free_unbacked_symbols(input.shape[axis]):
                aten._assert_async.msg(
                    torch.scalar_tensor(input.shape[axis] - 1, dtype=torch.int64),
                    f"{self._name}: it squeezes an axis whose length depends on the data and is "
                    "now 1, but a graph cannot change a rank. Name only other axes in squeeze.",
                )

    def _check_new_data(self, old: Tensor, new: Tensor) -> None:
        """The last step of ``x.data += y`` assigns the same view, which changes nothing."""
        places = [(x.shape, x.stride(), x.storage_offset()) for x in (old, new)]
        is_alias = old.dtype == new.dtype and torch._C._is_alias_of(old, new)  # type: ignore[attr-defined]
        if not (is_alias and statically_known_true(sym_eq(*places))):
            raise RuntimeError(
                f"{self._name}: it assigns to a tensor's .data, which a graph cannot do. Write "
                "`tensor.data.copy_(value)` instead."
            )


def _written(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    name = getattr(func, "__name__", "")
    is_in_place = _IN_PLACE.fullmatch(name) and name != "requires_grad_"
    return pytree.tree_leaves([args[:1] if is_in_place else (), kwargs.get("out")])


def _is_tracked(value: Any) -> bool:
    return isinstance(value, Tensor) and torch._C._functorch.is_gradtrackingtensor(value)


def _is_real(value: Any) -> bool:
    """Fake tensors pass for parameters in ``isinstance``."""
    is_plain = type(value) is Tensor or issubclass(type(value), nn.Parameter)
    return (
        is_plain
        and value.layout == torch.strided
        and torch._C._has_storage(value)
        and not _is_tracked(value)
    )


def place_of(x: Tensor) -> Hashable:
    return x.device, x.data_ptr(), x.dtype, x.shape, x.stride()
