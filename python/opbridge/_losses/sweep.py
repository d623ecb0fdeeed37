"""One pass over a loss head, a chunk of rows at a time, through one buffer of logits.

For each chunk, a matmul fills the buffer. One kernel finds each row's log-probability and entropy,
and overwrites the row with its gradient. Two more matmuls take that to the inputs.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

import opbridge
from opbridge._losses.products import multiply_into
from opbridge._modes import without_autocast

#: Each chunk rewrites the weight's whole gradient, so chunks are as tall as memory allows.
_MOST_ROWS = {"cpu": 512, "cuda": 4096}
#: So few logits are not worth another round of calls.
_FEW_LOGITS = {"cpu": 2**20, "cuda": 2**24}
#: The classes that a 16-bit matmul takes at a time on the CPU, where it copies its operands.
_SLAB = 4096
#: What the largest gradient of a row's results is scaled to in float16, so that those of unlikely
#: classes do not underflow. A logit's gradient is at most about 1 + log(classes) times as large.
_FLOAT16_UNIT = 1024


class Settings(NamedTuple):
    #: Of the matmuls' operands.
    dtype: torch.dtype
    ignore_index: int
    label_smoothing: float
    scale: float
    softcap: float | None

    @property
    def wide(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)


class Head(NamedTuple):
    """The inputs that can have gradients, or something for each of them."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None


def sweep(
    head: Head,
    target: Tensor,
    settings: Settings,
    upstream: Tensor | None = None,
    wanted: Sequence[bool] = (False, False, False),
) -> tuple[Tensor, list[Tensor | None]]:
    """float64[rows, 2] of log-probability and entropy, and the gradients for that `upstream`."""
    results, *gradients = torch.ops.opbridge._sweep_head(*head, target, upstream, wanted, *settings)
    return results, [
        x if is_wanted else None for x, is_wanted in zip(gradients, wanted, strict=True)
    ]


def _allocate(head: Head, wanted: Sequence[bool], settings: Settings) -> tuple[Tensor, ...]:
    shapes = head.hidden.shape, head.weight.shape, head.weight.shape[:1]
    results = head.hidden.new_empty(head.hidden.shape[0], 2, dtype=torch.float64)
    return results, *(
        results.new_empty(shape if is_wanted else [0], dtype=settings.wide)
        for shape, is_wanted in zip(shapes, wanted, strict=True)
    )


def _chunk_height(rows: int, classes: int, device: str) -> int:
    """About a quarter of the rows at most, in chunks of equal height."""
    tallest = max(_FEW_LOGITS[device] // classes, min(_MOST_ROWS[device], -(-rows // 4)), 1)
    height = -(-rows // -(-rows // tallest))
    return min(rows, -(-height // 128) * 128) if height > 512 else height


class _Sweep:
    def __init__(self, head: Head, wanted: Sequence[bool], settings: Settings) -> None:
        self.hidden, self.wanted, self.settings = head.hidden, wanted, settings
        self.weight = head.weight.to(settings.dtype)
        self.bias = None if head.bias is None else head.bias.to(settings.dtype).contiguous()
        self.outputs = _allocate(head, wanted, settings)
        self.classes = len(self.weight)
        step = _SLAB if self.weight.is_cpu and self.weight.itemsize == 2 else max(self.classes, 1)
        self.slabs = [slice(at, at + step) for at in range(0, self.classes, step)]

    def run(self, target: Tensor, upstream: Tensor | None) -> tuple[Tensor, ...]:
        counts = target != self.settings.ignore_index
        # The CPU can leave ignored rows out. A GPU would have to be waited for.
        rows = counts.nonzero()[:, 0] if target.is_cpu else None
        if rows is not None:
            _check_targets(target, counts, self.classes, self.settings.ignore_index)
        count = len(target if rows is None else rows)
        if count < len(target) or not count:
            for output in self.outputs[: 2 if count else 4]:
                output.zero_()
        if not count:
            return self.outputs

        boost = None
        if upstream is not None and self.settings.dtype == torch.float16:
            largest = upstream.where(counts[:, None], 0).abs().max() * abs(self.settings.scale)
            boost = _FLOAT16_UNIT / largest.clamp(min=1e-30)
            upstream = upstream * boost

        height = _chunk_height(count, max(self.classes, 1), target.device.type)
        # Rows start aligned, and their distance is no multiple of a cache's stride.
        pitch = (-(-self.classes // 64) | 1) * 64
        buffer = self.weight.new_empty(height, pitch)
        for begin in range(0, count, height):
            span = slice(begin, begin + height)
            at = span if rows is None or count == len(target) else rows[span]
            hidden = self.hidden[at].to(self.settings.dtype)
            if rows is None:
                hidden = hidden.where(counts[at, None], 0)
            given = None if upstream is None else upstream[at]
            self._take_chunk(buffer[: len(hidden)], hidden, target[at], given, at, begin == 0)
        if boost is not None:
            for gradient in self.outputs[1:]:
                gradient.div_(boost)
        return self.outputs

    def _take_chunk(
        self,
        buffer: Tensor,
        hidden: Tensor,
        target: Tensor,
        upstream: Tensor | None,
        at: slice | Tensor,
        is_first: bool,
    ) -> None:
        results, of_hidden, of_weight, of_bias = self.outputs
        hidden, logits = hidden.contiguous(), buffer[:, : self.classes]
        for slab in self.slabs:
            bias = None if self.bias is None else self.bias[slab]
            multiply_into(logits[:, slab], hidden, self.weight[slab].T, bias)
        results[at] = opbridge.ops._head_rows_(
            buffer, self.classes, target, upstream, *self.settings[1:]
        )

        if self.wanted[0]:
            part = of_hidden.new_empty(hidden.shape)
            for slab in self.slabs:
                multiply_into(
                    part, logits[:, slab], self.weight[slab], part if slab.start else None
                )
            of_hidden[at] = part
        sums = [(of_weight, hidden)] if self.wanted[1] else []
        sums += [(of_bias[:, None], hidden.new_ones(len(hidden), 1))] if self.wanted[2] else []
        for total, factor in sums:
            for slab in self.slabs:
                part = total[slab]
                multiply_into(part, logits[:, slab].T, factor, None if is_first else part)


def _check_targets(target: Tensor, counts: Tensor, classes: int, ignore_index: int) -> None:
    if len(strays := (counts & ((target < 0) | (target >= classes))).nonzero()):
        raise RuntimeError(
            f"opbridge_ops::linear_cross_entropy, linear_log_probs: 'target' holds "
            f"{int(target[strays[0]])} at position {int(strays[0])}, which is out of range for "
            f"{classes} classes and is not ignore_index ({ignore_index}). Check the labels against "
            "the vocabulary."
        )


def _run(*arguments: Any) -> tuple[Tensor, ...]:
    hidden, weight, bias, target, upstream, wanted, *settings = arguments
    with torch.no_grad(), without_autocast():
        return _Sweep(Head(hidden, weight, bias), wanted, Settings(*settings)).run(target, upstream)


def _trace(*arguments: Any) -> tuple[Tensor, ...]:
    hidden, weight, bias, _, _, wanted, *settings = arguments
    return _allocate(Head(hidden, weight, bias), wanted, Settings(*settings))


def _refuse_gradient(*_: object) -> NoReturn:
    raise RuntimeError(
        "opbridge_ops: this linear_cross_entropy or linear_log_probs was decomposed without its "
        "gradient. Differentiate the program before run_decompositions()."
    )


_library = torch.library.Library("opbridge", "FRAGMENT")
_library.define(
    "_sweep_head(Tensor hidden, Tensor weight, Tensor? bias, Tensor target, Tensor? upstream, "
    "bool[3] wanted, ScalarType dtype, int ignore_index, float label_smoothing, float scale, "
    "float? softcap) -> (Tensor, Tensor, Tensor, Tensor)",
    tags=[torch.Tag.pt2_compliant_tag],
)
for _device in "CPU", "CUDA":
    _library.impl("_sweep_head", _run, _device)
_library.impl("_sweep_head", _trace, "Meta")
torch.library.register_autograd("opbridge::_sweep_head", _refuse_gradient, lib=_library)
