"""A user's Python kernel, with checks for the usual ways of leaving its outputs unwritten."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opbridge._formulas.parameters import Parameter
from opbridge._layouts import shares_memory

_MARKERS = 0xA7, 0x5B


def checked_kernel(
    op: str, function: Callable[..., Any], parameters: Sequence[Parameter]
) -> Callable[..., None]:
    outputs = {at: each for at, each in enumerate(parameters) if each.is_output}
    written = [at for at, each in enumerate(parameters) if each.is_output or each.mut]
    watched = [at for at, each in outputs.items() if not each.zeros]
    can_repeat = not any(each.mut for each in parameters)
    #: An output is watched until the function has been seen to write it in this dtype.
    seen: set[tuple[int, torch.dtype | None]] = set()

    def call(arguments: Sequence[Any]) -> None:
        if (returned := function(*arguments)) is not None:
            _check_returned(op, returned, [arguments[at] for at in written])

    def unwritten(arguments: Sequence[Any], places: Sequence[int], attempt: int) -> list[int]:
        for at in places:
            _bytes(arguments[at]).fill_(_MARKERS[attempt])
        call(arguments)
        return [at for at in places if _bytes(arguments[at]).eq(_MARKERS[attempt]).all()]

    def run_watched(arguments: Sequence[Any], places: Sequence[int]) -> None:
        suspects = unwritten(arguments, places, 0)
        # In a few bytes the marker may be a true result, which a second marker then shows.
        if suspects and can_repeat:
            for at in outputs.keys() - watched:
                if arguments[at] is not None:
                    arguments[at].zero_()
            suspects = unwritten(arguments, suspects, 1)
        for at in suspects:
            if can_repeat or arguments[at].nbytes >= 4:
                name = outputs[at].name
                raise RuntimeError(
                    f"{op}: its kernel did not write {name!r}. `{name} = ...` only names another "
                    f"tensor; write `{name}.copy_(...)` or `out={name}`."
                )
        seen.update((at, arguments[at].dtype) for at in places if at not in suspects)

    def run(*arguments: Any) -> None:
        for at in watched:
            if (y := arguments[at]) is not None and (at, y.dtype) not in seen and _can_be_read(y):
                return run_watched(
                    arguments, [each for each in watched if _can_be_read(arguments[each])]
                )
        return call(arguments)

    # In a function that torch.compile has left to Python, it would otherwise compile these frames.
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(run.__code__, frames._FrameExecStrategy(skip, skip))
    return run


def _can_be_read(y: Tensor | None) -> bool:
    """A stream that is being captured cannot be."""
    if y is None or y.numel() == 0:
        return False
    return not (y.is_cuda and torch.cuda.is_current_stream_capturing())


def _bytes(y: Tensor) -> Tensor:
    return y.unsqueeze(-1).view(torch.uint8)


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
