"""Compares a swap with its layer, on small tensors."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from opbridge._modes import without_autocast
from opbridge._patching.swap import MARK, Forward, LeftAloneError

_TOLERANCE = 2e-5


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
