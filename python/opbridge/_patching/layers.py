"""The swaps for norms and gated activations."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import activations

from opbridge import ops
from opbridge._patching.probe import Probe, miniature
from opbridge._patching.swap import (
    Forward,
    IsSwapped,
    LeftAloneError,
    Swap,
    has_kernels,
    is_watched,
)


@dataclass(frozen=True)
class Norm(Swap):
    #: The attribute that holds it.
    eps: str
    offset: float
    #: Whether a wider weight widens the result.
    promotes: bool

    def relies_on(self, owner: Any) -> list[tuple[Any, str]]:
        return [(owner, "_norm")] if hasattr(owner, "_norm") else []

    def replace(self, owner: Any, is_swapped: IsSwapped) -> Forward:
        eps, offset, promotes = self.eps, self.offset, self.promotes

        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            x: Any = args[0] if len(args) == 1 and not kwargs else None
            weight = self.weight
            fits = has_kernels(x) and has_kernels(weight) and weight.shape == x.shape[-1:]
            if not (fits and is_swapped(self)):
                return owner.forward(self, *args, **kwargs)
            dtype = torch.promote_types(x.dtype, weight.dtype) if promotes else x.dtype
            return ops.rms_norm(x.to(dtype), weight, getattr(self, eps), offset).to(dtype)

        return forward

    def verify(self, layer: Any, theirs: Forward, ours: Forward) -> str:
        probe = Probe()
        # The last rows are small enough for eps to matter.
        x = probe.leaf(probe.noise(4, 24) * torch.tensor([[100], [1], [1e-3], [1e-6]]).float())
        twin = miniature(layer, weight=probe.leaf(probe.noise(24)))
        probe.compare(theirs, ours, twin, x)
        if theirs(twin, x.bfloat16()).dtype != ours(twin, x.bfloat16()).dtype:
            raise LeftAloneError("it mixes dtypes otherwise than the op")
        return "rms_norm"


_TANH = {"approximate": "tanh"}
#: `approximate` for geglu, or None for swiglu.
_ACTIVATIONS = {
    nn.SiLU: None,
    activations.SiLUActivation: None,
    activations.GELUActivation: "none",
    activations.GELUTanh: "tanh",
    activations.NewGELUActivation: "tanh",
}


@dataclass(frozen=True)
class GatedMlp(Swap):
    #: The projections that give the gate and its partner, apart or side by side.
    inputs: tuple[str, ...]
    activation: str

    def relies_on(self, owner: Any) -> list[tuple[Any, str]]:
        return [(activation, "forward") for activation in _ACTIVATIONS]

    def replace(self, owner: Any, is_swapped: IsSwapped) -> Forward:
        inputs, activation_name = self.inputs, self.activation

        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            activation = getattr(self, activation_name)
            fits = len(args) == 1 and not kwargs and _objection(activation) is None
            if not (fits and is_swapped(self)):
                return owner.forward(self, *args, **kwargs)
            parts = [getattr(self, name)(args[0]) for name in inputs]
            gate, up = parts if len(parts) == 2 else parts[0].chunk(2, dim=-1)
            return self.down_proj(_gated(activation, gate, up))

        return forward

    def verify(self, layer: Any, theirs: Forward, ours: Forward) -> str:
        activation = getattr(layer, self.activation)
        if reason := _objection(activation):
            raise LeftAloneError(reason)
        probe = Probe()
        parts = {name: probe.linear(8, 48 // len(self.inputs)) for name in self.inputs}
        parts |= {"down_proj": probe.linear(24, 8), self.activation: activation}
        x = probe.leaf(probe.noise(3, 8) * torch.tensor([[10], [1], [0.3]]).float())
        probe.compare(theirs, ours, miniature(layer, **parts), x)
        return "swiglu" if _ACTIVATIONS[type(activation)] is None else "geglu"


def _objection(activation: Any) -> str | None:
    if type(activation) not in _ACTIVATIONS:
        return f"its activation is {type(activation).__name__}"
    if not _has_its_usual_function(activation):
        return f"its {type(activation).__name__} has another function than PyTorch's gelu"
    return "its activation has hooks" if is_watched(activation) else None


def _has_its_usual_function(activation: Any) -> bool:
    if type(activation) is activations.GELUActivation:
        return activation.act is F.gelu
    if type(activation) is activations.GELUTanh:
        act = activation.act
        return isinstance(act, partial) and act.func is F.gelu and act.keywords == _TANH
    return True


def _gated(activation: Any, gate: Tensor, up: Tensor) -> Any:
    if not (has_kernels(gate) and has_kernels(up) and gate.dtype == up.dtype):
        return activation(gate) * up
    approximate = _ACTIVATIONS[type(activation)]
    return ops.swiglu(gate, up) if approximate is None else ops.geglu(gate, up, approximate)
