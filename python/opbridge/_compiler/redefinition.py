"""Compiles a model again once a formula that its graph holds has been redefined."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from opbridge._compiler.model_state import ModelState
from opbridge._formulas.dependencies import Dependencies
from opbridge._layouts import span
from opbridge._model_watch import Table, follow_formulas


class _Blank:
    """Stands for an example tensor, without keeping its memory."""

    def __init__(self, x: Tensor) -> None:
        self._like = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
        self._device, self._requires_grad = x.device, x.requires_grad

    def tensor(self) -> Tensor:
        like = self._like
        x = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=self._device)
        x.as_strided([span(x)], [1]).zero_()
        return x.requires_grad_(self._requires_grad)


class Redefinitions:
    def __init__(
        self,
        name: str,
        dependencies: Dependencies,
        example: Any,
        state: ModelState | None,
        compile_again: Callable[[Any], nn.Module],
    ) -> None:
        """``state`` is None for a frozen graph, whose weights the model may no longer have."""
        self._name, self._dependencies = name, dependencies
        self._state, self._compile_again = state, compile_again
        self._example = pytree.tree_map_only(Tensor, _Blank, example)

    def tables(self) -> list[Table]:
        return self._dependencies.tables()

    def follow(self, net: Any) -> None:
        if not self._dependencies.are_current():
            fresh = self._fresh(net)
            common = vars(nn.Module())
            vars(net).update(
                {key: value for key, value in vars(fresh).items() if key not in common}
            )
            follow_formulas(net)
        else:
            self._dependencies.guard_compiled_caller()

    def _fresh(self, net: Any) -> Any:
        if self._state is not None:
            with self._state.restored():
                fresh = self._compile_again(
                    pytree.tree_map_only(_Blank, _Blank.tensor, self._example)
                )
            if type(fresh) is type(net) and fresh._convention == net._convention:
                return fresh
        raise RuntimeError(
            f"{self._name}: an op whose formula is part of this graph has been redefined, or "
            "something that the formula reads has changed. Compile the model again."
        )
