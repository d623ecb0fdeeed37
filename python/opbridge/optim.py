"""Optimizers that update a whole group of parameters in one call."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

import opbridge
from opbridge._group_settings import GroupSettings, LiveGroup, is_capturing

__all__ = ["AdamW"]

_NAME = "opbridge.optim.AdamW"
_MOMENTS = "exp_avg", "exp_avg_sq", "max_exp_avg_sq"


class AdamW(torch.optim.AdamW):
    """``torch.optim.AdamW``, with its arguments and its state dict, for the CPU and CUDA.

    With ``fused=True``, as in PyTorch, a ``GradScaler`` does not wait for the GPU. With
    ``capturable=True``, a step that was captured in a CUDA graph goes on counting, and follows
    later changes to ``lr`` and the other settings.
    """

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self._adopt_groups()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._adopt_groups()

    def _adopt_groups(self) -> None:
        for at, group in enumerate(self.param_groups):
            _check_settings(group)
            # A state dict from an optimizer that was not capturable does not take that away.
            group["capturable"] = group["capturable"] or self.defaults["capturable"]
            if group["capturable"] and not isinstance(group, LiveGroup):
                self.param_groups[at] = LiveGroup(group)

    @_disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            # Every parameter is checked before any is written.
            batches = [_batches_of(group) for group in self.param_groups]
            for at, group in enumerate(self.param_groups):
                for params in batches[at]:
                    self._update(params, group, self._settings_of(at).on(params[0].device, group))
        return loss

    def _settings_of(self, at: int) -> GroupSettings:
        if isinstance(group := self.param_groups[at], LiveGroup):
            return group.settings
        kept = vars(self).setdefault("_settings", collections.defaultdict(GroupSettings))
        return kept[at]  # type: ignore[no-any-return]

    def _update(self, params: list[Tensor], group: dict[str, Any], settings: Tensor) -> None:
        names = _MOMENTS if group["amsgrad"] else _MOMENTS[:2]
        states = [self._state_of(param, names) for param in params]
        rows = [
            _as_stored(param, [param.grad, *(state[name] for name in names)])
            for param, state in zip(params, states, strict=True)
        ]
        stored, grads, *moments = map(list, zip(*rows, strict=True))
        # A GradScaler leaves these for a fused optimizer.
        scale, skip = (getattr(self, name, None) for name in ("grad_scale", "found_inf"))
        if scale is not None:
            torch._foreach_div_(grads, _on_device(scale, settings))
        opbridge.ops._adamw_group_(
            stored,
            grads,
            [moment for column in moments for moment in column],
            [state["step"] for state in states],
            settings,
            bool(group["maximize"]),
            None if skip is None else _on_device(skip, settings),
        )
        torch.autograd.graph.increment_version([x for x in params if _is_distributed(x)])

    def _state_of(self, param: Tensor, names: Sequence[str]) -> dict[str, Tensor]:
        state: dict[str, Tensor] = self.state[param]
        step = state.get("step")
        if step is not None and step.device == param.device and step.dtype == torch.float32:
            return state
        if is_capturing(param.device):
            raise RuntimeError(
                f"{_NAME}: its state is made by a first step. Take one before the capture."
            )
        if step is None:
            step = torch.zeros((), device=param.device)
            state.update({name: torch.zeros_like(param) for name in names})
        state["step"] = step.to(param.device, torch.float32)
        return state


def _check_settings(group: dict[str, Any]) -> None:
    if group["differentiable"]:
        raise ValueError(f"{_NAME}: it is not differentiable. Use torch.optim.AdamW.")
    if not group["decoupled_weight_decay"]:
        raise ValueError(f"{_NAME}: its weight decay is always decoupled. Use torch.optim.Adam.")
    if not all(isinstance(beta, Tensor) or 0 <= beta < 1 for beta in group["betas"]):
        raise ValueError(f"{_NAME}: betas is {group['betas']}, but each must be in [0, 1).")


def _batches_of(group: dict[str, Any]) -> list[list[Tensor]]:
    """The parameters that have gradients, by device and dtype.

    As in PyTorch, a tied weight that is listed twice takes two steps, so the second comes later.
    """
    _check_settings(group)
    batches = collections.defaultdict(list)
    times_seen: collections.Counter[int] = collections.Counter()
    for param in group["params"]:
        if param.grad is None:
            continue
        if param.grad.layout != torch.strided or not (param.is_cpu or param.is_cuda):
            raise RuntimeError(
                f"{_NAME}: it takes dense gradients on the CPU and CUDA, but one is "
                f"{param.grad.layout} on {param.device}. Use another optimizer for it."
            )
        place = getattr(param, "_local_tensor", param).data_ptr() or id(param)
        times_seen[place] += 1
        batches[param.device, param.dtype, times_seen[place]].append(param)
    return list(batches.values())


def _is_distributed(x: Tensor) -> bool:
    return hasattr(x, "device_mesh")


def _as_stored(param: Any, others: list[Any]) -> list[Tensor]:
    """Real, local views of these, with their axes in the order of the parameter's memory."""
    tensors = [param, *others]
    if _is_distributed(param):
        if others[0].placements != param.placements:
            tensors[1] = others[0].redistribute(param.device_mesh, param.placements)
        tensors = [x.to_local() for x in tensors]
    if param.is_complex():
        tensors = [torch.view_as_real(x.resolve_conj()) for x in tensors]
    if not tensors[0].is_contiguous():
        order = tensors[0].dim_order()
        tensors = [x.permute(order) for x in tensors]
    return tensors


def _on_device(number: Tensor, beside: Tensor) -> Tensor:
    return number.to(beside.device, torch.float32, non_blocking=beside.is_cuda).reshape(())
