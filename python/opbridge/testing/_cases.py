"""One call of an op, and the other dtypes, sizes and layouts that its signature allows."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeGuard

import torch
from torch import Tensor


@dataclass(frozen=True)
class Parameter:
    name: str
    dtype_variable: str | None
    leading: bool
    any_shape: bool
    #: The axes after `...`. Those that cannot be resized on their own are None.
    axes: list[str | None]
    mut: bool
    has_gradient: bool
    nograd: bool

    def labels(self, x: Tensor) -> list[Hashable]:
        """Axes with one label must keep one size."""
        if self.any_shape:
            return [(x.shape, axis) for axis in range(x.dim())]
        return [*range(len(self.axes) - x.dim(), 0), *self.axes]


def _reversed_axes(x: Tensor) -> Tensor:
    order = list(reversed(range(x.dim())))
    return x.permute(order).clone(memory_format=torch.contiguous_format).permute(order)


#: Each gives a copy.
LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "as given": torch.clone,
    "offset by one element": lambda x: x.new_zeros(x.numel() + 1)[1:].view(x.shape).copy_(x),
    "at every other element": lambda x: x.new_zeros(*x.shape, 2)[..., 0].copy_(x),
    "with reversed axes": _reversed_axes,
}


def is_inexact(x: Tensor | None) -> TypeGuard[Tensor]:
    return x is not None and (x.is_floating_point() or x.is_complex())


def widen(x: Tensor) -> Tensor:
    """A copy as the reference takes it."""
    wide = torch.complex128 if x.is_complex() else torch.float64 if is_inexact(x) else x.dtype
    return x.detach().to("cpu", wide, copy=True)


def _axis_name(label: Hashable) -> str:
    if isinstance(label, tuple):
        return f"axis {label[1]} of {list(label[0])}"
    return f"axis {label} of ..." if isinstance(label, int) else str(label)


@dataclass(frozen=True)
class Case:
    """Its tensors are on the CPU, and are never handed out."""

    parameters: Mapping[str, Parameter]
    arguments: Mapping[str, Any]
    by_name: bool
    device: str = "cpu"
    layout: str = "as given"

    def tensors(self) -> Iterator[tuple[str, Parameter, Tensor]]:
        """Those of a list are named as `xs[0]`."""
        for name, value in self.arguments.items():
            for at, x in enumerate(value if isinstance(value, list | tuple) else [value]):
                if isinstance(x, Tensor):
                    yield name if x is value else f"{name}[{at}]", self.parameters[name], x

    def map(self, change: Callable[[Parameter, Tensor], Tensor]) -> "Case":
        def visit(name: str, value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [visit(name, item) for item in value]
            return change(self.parameters[name], value) if isinstance(value, Tensor) else value

        return replace(self, arguments={name: visit(name, x) for name, x in self.arguments.items()})

    def call(self, function: Callable[..., Any]) -> Any:
        return function(**self.arguments) if self.by_name else function(*self.arguments.values())

    def cast(self, device: str, dtypes: Mapping[str, str]) -> "Case":
        def change(parameter: Parameter, x: Tensor) -> Tensor:
            name = dtypes.get(parameter.dtype_variable or "")
            return x.to(getattr(torch, name)) if name else x

        return replace(self.map(change), device=device)

    def sizes(self) -> dict[Hashable, int]:
        found: dict[Hashable, int] = {}
        for _, parameter, x in self.tensors():
            for label, size in zip(parameter.labels(x), x.shape, strict=False):
                if label is not None and found.get(label, 1) == 1:
                    found[label] = size
        return found

    def take(self, label: Hashable, indices: range) -> "Case":
        """Selects along the axes with this label, unless they broadcast. Indices wrap."""
        size = self.sizes()[label]

        def change(parameter: Parameter, x: Tensor) -> Tensor:
            for axis, own in enumerate(parameter.labels(x)):
                if own == label and x.shape[axis] == size:
                    x = x.index_select(axis, torch.tensor(indices, dtype=torch.long) % size)
            return x

        return self.map(change)

    def stacked(self) -> "Case":
        """With one more axis before `...`. Its first slice is this case, and its second differs."""
        ranks = (x.dim() - len(p.axes) for _, p, x in self.tensors() if p.leading)
        rank = max(ranks, default=0)

        def change(parameter: Parameter, x: Tensor) -> Tensor:
            if not parameter.leading:
                return x
            x = x[(None,) * (rank + len(parameter.axes) - x.dim())]
            return torch.stack([x, x * 1.5 + 0.25 if is_inexact(x) else x])

        return self.map(change)

    def variations(self) -> Iterator[tuple[str, "Case"]]:
        """Each comes with a few words that say what was varied."""
        for layout in LAYOUTS:
            yield "at its own size", replace(self, layout=layout)
        for label, size in self.sizes().items():
            for other in {0, 1, 67} - {size} if size else ():
                yield f"with {_axis_name(label)} = {other}", self.take(label, range(other))

    def simplifications(self) -> Iterator["Case"]:
        if self.layout != "as given":
            yield replace(self, layout="as given")
        for label, size in self.sizes().items():
            halves = range(size // 2), range(size // 2, size)
            for part in (*halves, range(size - 1), range(1, size)):
                if 0 < len(part) < size:
                    yield self.take(label, part)

    def __str__(self) -> str:
        def show(value: Any) -> str:
            shape = f"  # {value.dtype}{list(value.shape)}" if isinstance(value, Tensor) else ""
            return f"{value!r}{shape}".replace("\n", "\n    ")

        lines = (f"\n  {name} = {show(value)}" for name, value in self.arguments.items())
        return f"on {self.device}, laid out {self.layout}:{''.join(lines)}"
