"""Where a tensor's elements lie, for the graphs whose results depend on that. Bundles store it."""

from typing import Any

import torch
from torch import Tensor, UntypedStorage

#: ``order``, the axes of a dense tensor from outermost to innermost, or else ``strides``. It may
#: also have ``offset``.
Layout = dict[str, Any]


def _axis_order(tensor: Tensor) -> Layout:
    return {"order": sorted(range(tensor.dim()), key=tensor.stride, reverse=True)}


def is_dense(tensor: Tensor) -> bool:
    return has_layout(tensor, _axis_order(tensor))


def span(tensor: Tensor) -> int:
    """How many elements of its storage lie from its first to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * step for size, step in steps) if tensor.numel() else 0


def empty_with_layout_of(x: Tensor) -> Tensor:
    """With the same offset too, in a storage of its own."""
    storage = UntypedStorage(x.untyped_storage().nbytes(), device=x.device)
    return x.new_empty(0).set_(storage, x.storage_offset(), x.shape, x.stride())


def describe_layout(tensor: Tensor, with_offset: bool) -> Layout:
    layout = _axis_order(tensor) if is_dense(tensor) else {"strides": list(tensor.stride())}
    return layout | {"offset": tensor.storage_offset()} if with_offset else layout


def has_layout(tensor: Tensor, layout: Layout) -> bool:
    if "offset" in layout and tensor.storage_offset() != layout["offset"]:
        return False
    if "strides" in layout:
        return bool(list(tensor.stride()) == layout["strides"])
    return tensor.dim() == len(layout["order"]) and tensor.permute(layout["order"]).is_contiguous()


def shares_memory(a: Tensor, b: Tensor) -> bool:
    """Whether they have one storage, also inside the wrappers of torch.func."""
    a, b = torch.func.debug_unwrap(a), torch.func.debug_unwrap(b)
    has_storage = torch._C._has_storage(a) and torch._C._has_storage(b)
    return a is b or (has_storage and torch._C._is_alias_of(a, b))  # type: ignore[attr-defined]
