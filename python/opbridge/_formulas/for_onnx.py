"""An ONNX file holds none of the conditions on sizes that a trace relied on.

So a formula's branch on a size that varies is refused, and the graph itself compares the sizes
that the trace took to be equal.
"""

import builtins
import collections
import contextlib
import itertools
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn
from unittest import mock

import torch
from torch import Tensor

from opbridge._formulas.code import is_known, package_of
from opbridge._formulas.parameters import Parameter

_SYMBOLS = (torch.SymInt, torch.SymFloat)
_EITHER_WAY = (operator.le, operator.ge)


def is_exporting() -> bool:
    onnx = sys.modules.get("torch.onnx")
    return onnx is not None and bool(onnx.is_in_onnx_export())


def refuse_branch(op: str) -> NoReturn:
    raise RuntimeError(
        f"{op}: its formula branches on a size that varies, and an ONNX file would hold only one "
        "branch. Fix that axis, or give its Dim a min and a max that decide the branch."
    )


@contextlib.contextmanager
def without_branches(op: str) -> Iterator[None]:
    """It watches comparisons, since PyTorch settles some, such as `n == 0`, at once."""

    def checked(method: Callable[..., Any], test: Callable[[Any, Any], Any]) -> Any:
        def compare(*operands: Any) -> Any:
            if _is_called_by_user() and not _is_decided(test, *operands):
                refuse_branch(op)
            return method(*operands)

        return compare

    def choosing(choose: Callable[..., Any]) -> Any:
        """PyTorch makes `n` of `max(n, 1)`."""

        def chosen(*operands: Any, **options: Any) -> Any:
            result = choose(*operands, **options)
            sizes = [x for x in operands if isinstance(x, torch.SymInt)]
            if len(operands) == 2 and sizes and _is_called_by_user():
                other = operands[operands[0] is sizes[0]]
                is_open = not any(_is_decided(test, sizes[0], other) for test in _EITHER_WAY)
                if is_open and str(result) in map(str, operands):
                    refuse_branch(op)
            return result

        return chosen

    with contextlib.ExitStack() as stack:
        for name in "max", "min":
            stack.enter_context(mock.patch.object(builtins, name, choosing(vars(builtins)[name])))
        for kind, name in itertools.product(_SYMBOLS, ("eq", "ne", "lt", "le", "gt", "ge", "bool")):
            method = checked(getattr(kind, f"__{name}__"), getattr(operator, name, operator.ne))
            stack.enter_context(mock.patch.object(kind, f"__{name}__", method))
        yield


def _is_called_by_user() -> bool:
    return not is_known(package_of(sys._getframe(2).f_globals.get("__name__")))


def _is_decided(test: Callable[[Any, Any], Any], left: Any, right: Any = 0) -> bool:
    # Importing these takes a second.
    from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

    if not isinstance(right, (int, float, *_SYMBOLS)):
        return True
    difference, sizes = (left - right).node.expr, left.node.shape_env
    ranges = {symbol: sizes.var_to_range[symbol] for symbol in difference.free_symbols}
    # PyTorch traces every axis as if its length were at least 2.
    least = _declared_minimums(sizes)
    for symbol, known in ranges.items():
        if known.lower == 2:
            ranges[symbol] = ValueRanges(least.get(symbol, 0), known.upper)
    bounds = bound_sympy(difference, ranges)
    low, high = float(bounds.lower), float(bounds.upper)
    return len({test(value, 0) for value in (low, min(max(0, low), high), high)}) == 1


def _declared_minimums(sizes: Any) -> dict[Any, int]:
    tensors: list[Any] = [x for x in sizes.tracked_fakes or () if isinstance(x.fake, Tensor)]
    return {
        size.node.expr: max(constraint.vr.lower, 0)
        for x in tensors
        for size, constraint in zip(x.fake.shape, x.symbolic_context.constraint_sizes, strict=True)
        if isinstance(size, torch.SymInt) and hasattr(constraint, "vr")
    }


def with_sizes_checked(inputs: Sequence[Parameter], values: Sequence[Any]) -> list[Any]:
    """Under ``@broadcast``, a trace takes two axes that vary to be equal, but one may later be 1.

    The graph stacks a line of each, which fails then. An input is multiplied by a 1 that comes from
    the stack's values, so that no optimiser drops it.
    """
    checked = list(values)
    lines: dict[int, dict[int, Tensor]] = collections.defaultdict(dict)
    for at, (x, parameter) in enumerate(zip(values, inputs, strict=True)):
        if parameter.broadcasts and isinstance(x, Tensor):
            count = x.dim() - len(parameter.dynamic)
            for axis in range(count):
                if isinstance(x.shape[axis], torch.SymInt):
                    lines[axis - count][at] = _line(x, axis)
    for by_input in lines.values():
        if len(by_input) > 1:
            one = torch.stack(list(by_input.values())).isnan().any().float().clamp(min=1)
            for at in [at for at in by_input if not inputs[at].mut][:1]:
                checked[at] = checked[at] * one.to(checked[at].dtype)
    return checked


def _line(x: Tensor, axis: int) -> Tensor:
    """As long as that axis, even if another is empty."""
    first = x.detach().movedim(axis, 0)[(slice(None), *[slice(1)] * (x.dim() - 1))]
    return first.float().unsqueeze(-1).sum(tuple(range(1, x.dim() + 1)))
