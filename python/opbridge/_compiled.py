"""Graphs that are compiled from PyTorch models. Pickles name these classes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from opbridge import _native
from opbridge._convention import Convention
from opbridge._graph import GraphModule
from opbridge._layouts import is_dense


class CompiledModule(GraphModule):
    """Takes the arguments of the model that it was compiled from, and returns what that does."""

    def __init__(self, graph: _native.Graph, weights: Sequence[Tensor]) -> None:
        convention = Convention.from_json(graph.convention)
        named = zip(graph.weight_names, weights, strict=True)
        super().__init__(
            graph, [_with_strides(x, convention.strides.get(name)) for name, x in named]
        )
        self._convention = convention
        self._result_spec: Any = None
        for name in convention.transient:
            path, _, leaf = name.rpartition(".")
            owner: Any = self
            for child in path.split(".") if path else []:
                owner = owner._modules[child]
            if leaf in owner._parameters:
                owner._buffers[leaf] = owner._parameters.pop(leaf)
            owner._non_persistent_buffers_set.add(leaf)

    def _flat_inputs(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
        return self._convention.flatten(self._graph_name, args, kwargs)

    def _untracked_writes(self) -> Sequence[int]:
        return self._convention.untracked

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        inputs = self._flat_inputs(args, kwargs)
        convention = self._convention
        arguments = inputs + self._weights() if convention.layouts else inputs
        convention.check(self._graph_name, arguments, self.training)
        outputs = super().forward(*inputs)
        listed = [outputs] if self._output_count == 1 else outputs
        return convention.build(listed, self._result_spec)


class FlatCompiledModule(CompiledModule):
    """The same for a model with nothing to arrange, at no cost in each call."""

    forward = GraphModule.forward


def compiled_module(graph: _native.Graph, weights: Sequence[Tensor]) -> CompiledModule:
    is_flat = Convention.from_json(graph.convention).is_flat()
    return (FlatCompiledModule if is_flat else CompiledModule)(graph, weights)


def _with_strides(weight: Tensor, strides: Sequence[int] | None) -> Tensor:
    """Bundles hold weights contiguously, and a call would copy any that was traced otherwise."""
    if strides is None or list(weight.stride()) == list(strides):
        return weight
    # Along an axis that was expanded, the first element stands for all.
    distinct = tuple(slice(None) if step else slice(1) for step in strides)
    with torch.inference_mode(False):
        laid_out = weight.new_empty_strided(weight.shape, strides)
        laid_out[distinct].copy_(weight.detach()[distinct])
        fits = is_dense(laid_out) or torch.equal(laid_out, weight)
        return nn.Parameter(laid_out, requires_grad=False) if fits else weight
