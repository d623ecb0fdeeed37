"""An ONNX file holds none of the conditions on sizes that a trace relied on.

So a formula's branch on a size that varies is refused, and the graph itself compares the sizes
that the trace took to be equal.
"""

import collections
import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn
from unittest import mock

import torch
from torch import Tensor

from opbridge._formulas.code import is_known, package_of
from opbridge._formulas.parameters import Parameter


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
    decide = torch.SymBool.__bool__

    def checked(condition: torch.SymBool) -> bool:
        is_users = not is_known(package_of(sys._getframe(1).f_globals.get("__name__")))
        if is_users and not _is_decided(condition):
            refuse_branch(op)
        return decide(condition)

    with mock.patch.object(torch.SymBool, "__bool__", checked):
        yield


def _is_decided(condition: Any) -> bool:
    # Importing these takes a second.
    from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

    expression, known = condition.node.expr, condition.node.shape_env.var_to_range
    ranges = {symbol: known[symbol] for symbol in expression.free_symbols}
    # PyTorch takes an axis with no least length to have at least 2.
    ranges |= {x: ValueRanges(1, each.upper) for x, each in ranges.items() if each.lower == 2}
    return bool(bound_sympy(expression, ranges).is_singleton())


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
