"""The loss head's derivatives. A sweep gives the first, and PyTorch's own ops any higher one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opbridge._losses.plain import plain_rows
from opbridge._losses.sweep import Head, Settings, sweep

Gradients = Sequence[Tensor | None]


def _upstream(on_log_prob: Tensor, on_entropy: Tensor | None = None) -> Tensor:
    on_entropy = torch.zeros_like(on_log_prob) if on_entropy is None else on_entropy
    return torch.stack([on_log_prob, on_entropy], 1).double()


def _sweep_again(ctx: Any, upstream: Tensor) -> Gradients:
    *tensors, target = ctx.saved_tensors
    wanted = ctx.needs_input_grad[:3]
    if not torch.is_grad_enabled():
        return sweep(Head(*tensors), target, ctx.settings, upstream, wanted)[1]
    # One input may depend on another, as with tied weights. Views keep their gradients apart.
    tensors = [x if x is None else x.view_as(x) for x in tensors]
    results = torch.stack(plain_rows(Head(*tensors), target, ctx.settings), 1)
    inputs = [x for x, is_wanted in zip(tensors, wanted, strict=True) if is_wanted]
    found = iter(torch.autograd.grad(results, inputs, upstream.to(results), create_graph=True))
    return [next(found) if is_wanted else None for is_wanted in wanted]


class Rows(torch.autograd.Function):
    """Each row's results. Their gradients may differ, so the backward needs the logits again."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        *tensors, target, ctx.settings = inputs
        ctx.save_for_backward(*tensors, target)
        results = sweep(Head(*tensors), target, ctx.settings)[0]
        log_prob, entropy = (x.to(ctx.settings.wide, copy=True) for x in results.unbind(1))
        return log_prob, entropy

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Gradients:
        return *_sweep_again(ctx, _upstream(*upstream)), None, None


class Total(torch.autograd.Function):
    """The sum of the rows' losses. The forward finds the gradients too, and saves one matmul."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        *tensors, target, ctx.settings = inputs
        ctx.save_for_backward(*tensors, target)
        results, ctx.found = _sweep_total(ctx, Head(*tensors), target)
        ctx.has_rows = (target != ctx.settings.ignore_index).any()
        return (0 - results[:, 0].sum()).to(ctx.settings.wide)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Gradients:
        # The mean of no rows has an infinite derivative, and gradients of zero.
        factor = upstream[0].where(ctx.has_rows, 0)
        # The first backward scales them in place and gives them away. A later one starts afresh.
        found, ctx.found = ctx.found, None
        if found is None or torch.is_grad_enabled():
            *tensors, target = ctx.saved_tensors
            if torch.is_grad_enabled():
                return *_sweep_again(ctx, _upstream(-factor.expand(target.shape))), None, None
            found = _sweep_total(ctx, Head(*tensors), target)[1]
        scale = Tensor.mul_ if _runs_once(factor) else Tensor.mul
        return *(x if x is None else scale(x, factor) for x in found), None, None


def _sweep_total(ctx: Any, head: Head, target: Tensor) -> tuple[Tensor, Gradients]:
    upstream = _upstream(torch.full_like(target, -1))
    return sweep(head, target, ctx.settings, upstream, ctx.needs_input_grad[:3])


def _runs_once(factor: Tensor) -> bool:
    """Whether this backward is neither batched nor recorded to be run again."""
    is_captured = factor.is_cuda and torch.cuda.is_current_stream_capturing()
    return type(factor) is Tensor and torch._C._has_storage(factor) and not is_captured


def total_loss(head: Head, target: Tensor, settings: Settings) -> Tensor:
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in head):
        return Total.apply(*head, target, settings)  # type: ignore[no-any-return]
    return (0 - sweep(head, target, settings)[0][:, 0].sum()).to(settings.wide)
