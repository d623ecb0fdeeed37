"""A model as a function of its graph's inputs and weights, as it stood when it was compiled.

Derivatives are traced from the model's own code. The exported graph would not do: it has lost the
model's ``no_grad`` blocks, its tensor hooks and the backwards of its autograd Functions.
"""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from opbridge._compiler.model_settings import ModelSettings
from opbridge._compiler.model_state import ModelState
from opbridge._compiler.recording import Recorder
from opbridge._formulas.derivatives import Tensors, nodes_between


class _Substituting(TorchFunctionMode):
    """For the tensors that a model reaches other than through a module's attributes.

    It also says which weights require grad. In a trace only those do whose gradients are wanted.
    """

    def __init__(self, stand_ins: Mapping[int, Any], trainable: Mapping[int, bool]) -> None:
        super().__init__()
        self._stand_ins, self._trainable = stand_ins, trainable

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = pytree.tree_map(
            lambda x: self._stand_ins.get(id(x), x), (args, kwargs or {})
        )
        is_question = func == Tensor.requires_grad.__get__  # type: ignore[attr-defined]
        if is_question and id(args[0]) in self._trainable:
            return self._trainable[id(args[0])]
        return func(*args, **kwargs)


class ModelFunction:
    def __init__(
        self,
        recorder: Recorder,
        state: ModelState,
        example: Any,
        varying: Sequence[bool],
        weights: Sequence[Tensor],
        held: Collection[int],
    ) -> None:
        """``varying`` tells which of the example's leaves the graph takes. ``held`` has the ids of
        the weights that the model also finds outside its tables of parameters and buffers."""
        self._model, self._name, self._state = recorder.model, recorder.name, state
        leaves, self._spec = pytree.tree_flatten(example)
        self._constants = {at: x for at, x in enumerate(leaves) if not varying[at]}
        #: For each leaf that varies: None for a number, or else whether the tensor requires grad.
        self._inputs = {
            at: x.requires_grad and recorder.differentiates if isinstance(x, Tensor) else None
            for at, x in enumerate(leaves)
            if varying[at]
        }
        positions = {id(x): at for at, x in enumerate(weights)}
        self._held = [(x, positions[id(x)]) for x in weights if id(x) in held]
        self._places = [
            (table, key, positions[id(x)])
            for attributes, _ in state.attributes
            for table in (attributes, attributes["_parameters"], attributes["_buffers"])
            for key, x in table.items()
            if id(x) in positions
        ]
        self.settings = ModelSettings(self._model, state, weights)

    def __call__(self, tensors: Tensors, scalars: Sequence[Any]) -> tuple[Tensors, Tensors]:
        """Takes the graph's inputs and then its weights. Gives the result's tensors, and then
        those operands again, with what the model assigned to its buffers."""
        tensor, scalar = iter(tensors), iter(scalars)
        leaves = dict(self._constants)
        if objection := self.settings.objection():
            raise RuntimeError(f"{self._name}: {objection}")
        with self._state.restored(), torch.enable_grad():
            for at, is_tracked in self._inputs.items():
                leaves[at] = (
                    next(scalar) if is_tracked is None else _as_input(next(tensor), is_tracked)
                )
            weights = list(tensor)
            trainable = dict(zip(map(id, weights), self.settings.trainable, strict=False))
            for table, key, position in self._places:
                table[key] = weights[position]
            stand_ins = {id(x): weights[position] for x, position in self._held}
            args, kwargs = self._spec.unflatten([leaves[at] for at in range(len(leaves))])
            needs_mode = stand_ins or trainable
            with _Substituting(stand_ins, trainable) if needs_mode else contextlib.nullcontext():
                result = self._model(*args, **kwargs)
            ends, first = list(tensors), len(tensors) - len(weights)
            for table, key, position in self._places:
                if table.get(key) is not weights[position]:
                    ends[first + position] = table.get(key)
        results = [y for y in pytree.tree_leaves(result) if isinstance(y, Tensor)]
        if stand_ins:
            self._check_reached(results, tensors, stand_ins)
        return [stand_ins.get(id(y), y) for y in results], ends

    def _check_reached(
        self, results: Tensors, tensors: Tensors, stand_ins: Mapping[int, Any]
    ) -> None:
        for node in nodes_between(results, tensors):
            leaf = getattr(node, "variable", None)
            if stand_ins.get(id(leaf), leaf) is not leaf:
                raise RuntimeError(
                    f"{self._name}: it passes a parameter that it holds in a closure or a list "
                    "to an autograd.Function, where its gradient would be lost. Make it a module's."
                )


def _as_input(x: Any, is_tracked: bool) -> Any:
    """The model may differentiate by it, and may itself call ``requires_grad_``."""
    if not is_tracked or x.requires_grad:
        return x if x.requires_grad else x.view_as(x)
    return x.detach().requires_grad_()
