"""What every swap is."""

import abc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module as every_module

Forward = Callable[..., Any]
#: Whether a layer still has its mark, and nothing that its swap relies on has been replaced.
IsSwapped = Callable[[Any], bool]

#: The attribute that a layer has while it is swapped.
MARK = "_opbridge_patched"


class LeftAloneError(Exception):
    """Says why, as the end of a sentence about the layer."""


class Swap(abc.ABC):
    @abc.abstractmethod
    def relies_on(self, owner: Any) -> list[tuple[Any, str]]:
        """The functions that it stands for besides the forward of `owner`, by holder and name."""

    @abc.abstractmethod
    def replace(self, owner: Any, is_swapped: IsSwapped) -> Forward:
        """A forward for `owner`, a class. A call uses the class's own unless ours does the same."""

    @abc.abstractmethod
    def verify(self, layer: Any, theirs: Forward, ours: Forward) -> str:
        """The name of the op, unless it raises. It neither calls nor changes `layer` itself."""


def has_kernels(x: Any) -> bool:
    """Whether the ops take `x` as PyTorch's own do."""
    is_plain = isinstance(x, Tensor) and not hasattr(x, "device_mesh") and not x.is_nested
    return is_plain and x.device.type in ("cpu", "cuda") and x.is_floating_point()


def is_watched(layer: Any) -> bool:
    """Whether anything but its class's forward would miss a call of `layer`."""
    return bool(
        layer._forward_hooks
        or layer._forward_pre_hooks
        or layer._backward_hooks
        or layer._backward_pre_hooks
        or every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
        or "forward" in layer.__dict__
    )


def is_under_a_users_mode() -> bool:
    """Such a mode may change what the layer's own functions do, as to imitate quantisation."""
    for mode in torch.overrides._get_current_function_mode_stack():
        if not type(mode).__module__.startswith(("torch.", "opbridge.")):
            return True
    return False
