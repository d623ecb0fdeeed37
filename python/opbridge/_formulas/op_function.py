"""A user's formula, held to its op's signature."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from opbridge import _native
from opbridge._formulas.captures import Captures
from opbridge._formulas.dependencies import Dependencies
from opbridge._formulas.derivatives import Tensors
from opbridge._formulas.leftovers import leaving_no_tensors
from opbridge._formulas.parameters import Parameter, assemble, parameters_of
from opbridge._formulas.tallies import changed_and_read
from opbridge._formulas.trace import captured_tensor
from opbridge._layouts import shares_memory
from opbridge._modes import without_autocast

#: A shape, strides unless it is compact, and a dtype.
Form = tuple[list[Any], list[Any], torch.dtype]


class OpFunction:
    def __init__(self, op: str, function: Callable[..., Any], dependencies: Dependencies) -> None:
        self._op, self._function, self._dependencies = op, function, dependencies
        parameters = parameters_of(op)
        self.inputs = [each for each in parameters if not each.is_output]
        self.outputs = [each for each in parameters if each.is_output and not each.saved]

    def flat(self, tensors: Tensors, scalars: Sequence[Any]) -> Tensors:
        return self(assemble(self.inputs, tensors, scalars))

    def flat_on_copies(self, tensors: Tensors, scalars: Sequence[Any]) -> Tensors:
        values = zip(self.inputs, assemble(self.inputs, tensors, scalars), strict=True)
        return self([_each(Tensor.clone, x) if each.mut else x for each, x in values])

    def __call__(self, values: Sequence[Any]) -> list[Tensor | None]:
        """Takes a value for each input. Gives a new tensor for each output, as a kernel would."""
        self._check_captures()
        prepared, forms = _native.prepare_call(self._op, values)
        has_mut = any(each.mut for each in self.inputs)
        given = [
            _each(functools.partial(_presented, each, has_mut), x)
            for each, x in zip(self.inputs, prepared, strict=True)
        ]
        captures = self._dependencies.captures()
        with self._dependencies.collecting(), self._only_reading(given), without_autocast():
            returned = self._run(given)
            if not _native.are_unchanged(captures.tables):
                self._check_own_changes(captures, given)
        for each, value, seen in zip(self.inputs, prepared, given, strict=True):
            for x, copy in zip(_tensors(value), _tensors(seen), strict=True) if each.mut else ():
                if copy is not x:
                    x.copy_(copy)
        results: list[Tensor | None] = []
        sizes: dict[str, Any] = {}
        for output, form, y in zip(self.outputs, forms, self._listed(returned), strict=True):
            if form is not None:
                self._check_result(output, form, y, sizes)
            taken = pytree.tree_leaves([values, given, results])
            results.append(None if form is None else _laid_out(y, output, form, taken))
        return results

    def _run(self, given: Sequence[Any]) -> Any:
        if all(type(x) is Tensor for x in _tensors(given)):
            return self._function(*given)
        with leaving_no_tensors(self._dependencies.captures()):
            return self._function(*given)

    def reference(self, values: Sequence[Any]) -> Any:
        """For tensors that may be wider than the signature's dtypes."""
        narrowed = [
            _each(functools.partial(torch.empty_like, dtype=getattr(torch, each.dtype)), x)
            if each.dtype
            else x
            for each, x in zip(self.inputs, values, strict=True)
        ]
        pairs = zip(values, _native.prepare_call(self._op, narrowed)[0], strict=True)
        given = [
            x.expand_as(seen) if isinstance(x, Tensor) else seen if x is None else x
            for x, seen in pairs
        ]
        with self._dependencies.collecting():
            return self._function(*given)

    def _check_captures(self) -> None:
        captures = self._dependencies.captures()
        if captures.tensors:
            raise captured_tensor(self._op, f"the tensor or array {captures.tensors[0]!r}")
        if captures.volatile:
            raise RuntimeError(
                f"{self._op}: its formula draws from {captures.volatile[0]!r}, whose values change "
                "with each call or thread, and a trace would keep one. Pass them as parameters."
            )
        if captures.asks_for_gradients():
            raise RuntimeError(
                f"{self._op}: its formula asks whether gradients are needed, and so its derivative "
                "might be another function's. Pass a bool instead."
            )
        self._dependencies.check_before_derivative(self._op)

    def _check_own_changes(self, before: Captures, given: Sequence[Any]) -> None:
        # Importing the tracer takes seconds.
        from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

        with disable_proxy_modes_tracing(), torch.no_grad():
            name = changed_and_read(
                before.variables,
                Captures(self._function).variables,
                lambda: self._run(_each(Tensor.clone, given)),
            )
        if name is not None:
            raise RuntimeError(
                f"{self._op}: its formula both changes and reads {name!r}, and a trace would keep "
                "one value of it. Change it outside, and pass it as a parameter."
            )

    @contextlib.contextmanager
    def _only_reading(self, given: Sequence[Any]) -> Iterator[None]:
        named = [
            (each, x)
            for each, value in zip(self.inputs, given, strict=True)
            for x in _tensors(value)
        ]
        versions = [
            (each, x, x._version) for each, x in named if not (each.mut or x.is_inference())
        ]
        yield
        for parameter, x, version in versions:
            if x._version != version:
                raise RuntimeError(
                    f"{self._op}: its formula writes {parameter.name!r}, which the signature does "
                    "not mark mut. Mark it, or clone it first."
                )

    def _listed(self, returned: Any) -> Sequence[Any]:
        if not self.outputs:
            return []
        results = returned if isinstance(returned, tuple | list) else [returned]
        if len(results) != len(self.outputs):
            raise RuntimeError(
                f"{self._op}: its formula returns {len(results)} values, but the signature has "
                f"{[each.name for each in self.outputs]}. Return those, without any that is saved."
            )
        return results

    def _check_result(self, output: Parameter, form: Form, y: Any, sizes: dict[str, Any]) -> None:
        shape, _, dtype = form
        if isinstance(y, Tensor) and y.dim() == len(shape):
            for axis, name in enumerate(output.dynamic, len(shape) - len(output.dynamic)):
                shape[axis] = sizes.setdefault(name, y.shape[axis]) if name else shape[axis]
            if y.dtype is dtype and y.layout is torch.strided and all(map(_equal, y.shape, shape)):
                return
        found = _describe(y.dtype, y.shape) if isinstance(y, Tensor) else type(y).__name__
        raise RuntimeError(
            f"{self._op}: its formula gives {output.name!r} as {found}, but the signature says "
            f"{_describe(dtype, shape)}. Change one of them."
        )


def _each(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    return pytree.tree_map_only(Tensor, change, value)


def _presented(parameter: Parameter, has_mut: bool, x: Tensor) -> Tensor:
    """As a kernel would get it: contiguous, and apart from any tensor that is written."""
    if parameter.mut:
        return x.contiguous()
    x = x.detach() if parameter.nograd else x
    return x.clone(memory_format=torch.contiguous_format) if has_mut else x.contiguous()


def _tensors(value: Any) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(value) if isinstance(x, Tensor)]


def _equal(a: Any, b: Any) -> bool:
    """Where a size depends on the data, the comparison is made when the graph runs."""
    same = a == b
    return bool(same.node.expect_true("", 0) if isinstance(same, torch.SymBool) else same)


def _describe(dtype: torch.dtype, shape: Sequence[Any]) -> str:
    sizes = [getattr(getattr(size, "node", None), "hint", size) for size in shape]
    return f"{str(dtype).removeprefix('torch.')}[{', '.join(map(str, sizes))}]"


def _laid_out(y: Tensor, output: Parameter, form: Form, taken: Sequence[Any]) -> Tensor:
    y = y.detach() if output.nograd else y
    if any(shares_memory(y, x) for x in _tensors(taken)):
        y = y.clone()
    if not form[1]:
        return y.contiguous()
    hints = [getattr(getattr(step, "node", None), "hint", step) or 0 for step in form[1]]
    order = sorted(range(y.dim()), key=lambda axis: -hints[axis])
    return y.permute(order).contiguous().permute([order.index(axis) for axis in range(y.dim())])
