"""A user's Python kernel, with checks for the usual ways of leaving its outputs unwritten."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opbridge._formulas.parameters import Parameter
from opbridge._layouts import shares_memory


def checked_kernel(
    op: str, function: Callable[..., Any], parameters: Sequence[Parameter]
) -> Callable[..., None]:
    outputs = {at: each for at, each in enumerate(parameters) if each.is_output}
    written = [at for at, each in enumerate(parameters) if each.is_output or each.mut]
    #: An output is watched until the function has been seen to write it.
    unseen = {at for at, each in outputs.items() if not each.zeros}

    def run(*arguments: Any) -> None:
        marked = [at for at in list(unseen) if _mark(arguments[at])] if unseen else ()
        returned = function(*arguments)
        if returned is not None:
            _check_returned(op, returned, [arguments[at] for at in written])
        for at in marked:
            if (arguments[at] == _marker(arguments[at].dtype)).all():
                name = outputs[at].name
                raise RuntimeError(
                    f"{op}: its kernel did not write {name!r}. `{name} = ...` only names another "
                    f"tensor; write `{name}.copy_(...)` or `out={name}`."
                )
            unseen.discard(at)

    # In a function that torch.compile has left to Python, it would otherwise compile these frames.
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(run.__code__, frames._FrameExecStrategy(skip, skip))
    return run


def _marker(dtype: torch.dtype) -> float:
    return -0.73 * torch.finfo(dtype).max if dtype.is_floating_point else -0x5EED_BEEF


def _mark(y: Tensor | None) -> bool:
    """A narrow type has no value to spare, and a stream that is being captured cannot be read."""
    if y is None or y.numel() == 0 or y.itemsize < (2 if y.is_floating_point() else 4):
        return False
    if not y.dtype.is_signed or (y.is_cuda and torch.cuda.is_current_stream_capturing()):
        return False
    y.fill_(_marker(y.dtype))
    return True


def _check_returned(op: str, returned: Any, written: Sequence[Any]) -> None:
    """``torch.add(a, b, out=y)`` returns ``y``, and a Triton launch returns its kernel."""
    tensors = [y for each in written for y in (each if isinstance(each, list) else [each])]
    for value in returned if isinstance(returned, tuple | list) else [returned]:
        if isinstance(value, Tensor) and not any(
            shares_memory(value, y) for y in tensors if y is not None
        ):
            raise RuntimeError(
                f"{op}: its kernel returns a new tensor, which would be lost. Write the outputs "
                "that it is given, or use @opbridge.formula."
            )
