"""Copies of the tensors that a compile freezes, shared by all the graphs that it makes."""

import copy
from typing import Any

from torch import Tensor

from opbridge._layouts import span


class Constants:
    def __init__(self) -> None:
        #: On the CPU, with the strides of their originals.
        self.listed: list[Tensor] = []
        # By id. The original is kept, so that its id stays its own.
        self._numbers: dict[int, tuple[int, Tensor]] = {}
        self._storages: dict[Any, Any] = {}

    def number(self, tensor: Tensor) -> int:
        """Where its copy is among those listed."""
        if id(tensor) not in self._numbers:
            memory = tensor.detach().as_strided([span(tensor)], [1]).to("cpu", copy=True)
            self._numbers[id(tensor)] = len(self.listed), tensor
            self.listed.append(memory.as_strided(tensor.shape, tensor.stride()))
        return self._numbers[id(tensor)][0]

    def with_storage(self, value: Any) -> Any:
        """At the same place in a copy of its whole storage, which PyTorch's ops can reach."""
        return copy.deepcopy(value.detach(), self._storages) if isinstance(value, Tensor) else value
