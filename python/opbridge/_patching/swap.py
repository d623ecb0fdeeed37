"""What every swap is, and the probe that compares one with its layer."""

import abc
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as every_module
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from opbridge._modes import without_autocast

Forward = Callable[..., Any]
#: Whether a layer still has its mark, and nothing that its swap relies on has been replaced.
IsSwapped = Callable[[Any], bool]

#: The attribute that a layer has while it is swapped.
MARK = "_opbridge_patched"
_TOLERANCE = 2e-5


class LeftAloneError(Exception):
    """Says why, as the end of a sentence about the layer."""


class Swap(abc.ABC):
    def relies_on(self, owner: Any) -> list[tuple[Any, str]]:
        """The functions that it stands for besides the forward of `owner`, by holder and name."""
        return []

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


def miniature(layer: nn.Module, **parts: Any) -> Any:
    """A layer with the class and the settings of `layer`, these parts and no hooks, in training."""
    twin: Any = object.__new__(type(layer))
    nn.Module.__init__(twin)
    for name, value in vars(layer).items():
        vars(twin).setdefault(name, value)
    for name, part in parts.items():
        vars(twin).pop(name, None)
        setattr(twin, name, part)
    vars(twin)[MARK] = True
    return twin


class Probe:
    """Small tensors on the CPU. They leave PyTorch's own random numbers as they were."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)
        self._leaves: list[Tensor] = []

    def noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32)

    def leaf(self, values: Tensor) -> nn.Parameter:
        self._leaves.append(made := nn.Parameter(values))
        return made

    def linear(self, inputs: int, outputs: int, bias: bool = False) -> nn.Linear:
        layer = nn.Linear(inputs, outputs, bias=False, device="meta")
        layer.weight = self.leaf(self.noise(outputs, inputs))
        if bias:
            layer.bias = self.leaf(self.noise(outputs))
        return layer

    def compare(self, theirs: Forward, ours: Forward, *args: Any, **kwargs: Any) -> None:
        expected = pytree.tree_leaves(theirs(*args, **kwargs))
        with _Witness() as witness:
            actual = pytree.tree_leaves(ours(*args, **kwargs))
        if not witness.saw_our_op:
            raise LeftAloneError("its probe did not reach the op")
        _require_equal("values", expected, actual)
        upstream = [self.noise(*x.shape) for x in expected]
        expected, actual = (
            list(torch.autograd.grad(each, self._leaves, upstream, materialize_grads=True))
            for each in (expected, actual)
        )
        _require_equal("gradients", expected, actual)


class _Witness(TorchFunctionMode):
    """A swap that fell back on its layer would pass any comparison."""

    saw_our_op = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.saw_our_op |= getattr(func, "namespace", None) == "opbridge_ops"
        return func(*args, **kwargs or {})


def _require_equal(what: str, expected: Sequence[Tensor], actual: Sequence[Tensor]) -> None:
    for theirs, ours in zip(expected, actual, strict=True):
        if theirs.shape != ours.shape or theirs.dtype != ours.dtype:
            raise LeftAloneError(f"its {what} have another shape or dtype than the op's")
        # Each row is held to its own size, so that a small one counts.
        size = torch.atleast_1d(theirs).abs().amax(-1, keepdim=True)
        if not ((ours - theirs).abs() <= _TOLERANCE * size).all():
            raise LeftAloneError(f"its {what} differ from the op's")


@contextlib.contextmanager
def probing() -> Iterator[None]:
    """Sets aside the caller's modes. A probe that fails in any way has verified nothing."""
    try:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            without_autocast(),
            torch.device("cpu"),
            torch.random.fork_rng(devices=[]),
        ):
            yield
    except LeftAloneError:
        raise
    except Exception as error:
        raise LeftAloneError(f"its probe raised {type(error).__name__}: {error}") from error
