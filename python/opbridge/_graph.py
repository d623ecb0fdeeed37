"""Whole graphs as modules."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function

from opbridge import _native
from opbridge._graph_profile import Profile, profile_graph
from opbridge._library import StrPath
from opbridge._model_watch import ModelWatch, follow_formulas

#: Covers the names and attributes of the classes that a pickled graph holds.
_PICKLE_VERSION = 1
_Module = TypeVar("_Module", bound="Trainable")


def add_weight(module: nn.Module, path: Sequence[str], weight: Tensor) -> None:
    # Straight into the dictionaries, since a weight may be named as a method is.
    owner: Any = module
    for name in path[:-1]:
        if name not in owner._modules:
            owner._modules[name] = nn.Module()
        owner = owner._modules[name]
    kept = owner._parameters if isinstance(weight, nn.Parameter) else owner._buffers
    kept[path[-1]] = weight


def find_weights(module: nn.Module, graph: str, paths: Sequence[Sequence[str]]) -> list[Tensor]:
    weights = []
    for path in paths:
        owner: Any = module
        for name in path[:-1]:
            owner = owner._modules[name]
        leaf = path[-1]
        found = owner._parameters[leaf] if leaf in owner._parameters else getattr(owner, leaf, None)
        if found is None:
            raise RuntimeError(
                f"{graph}: its weight {'.'.join(path)!r} was removed. Put it back, or compile the "
                "model again."
            )
        weights.append(found)
    return weights


def write_back(
    arguments: Sequence[Any],
    writes: Sequence[int],
    untracked: Sequence[int],
    outputs: Sequence[Any],
) -> Sequence[Any]:
    """Copies the last outputs into the arguments at ``writes``, and gives the others."""
    count = len(outputs) - len(writes)
    for number, at in enumerate(writes):
        # A tracked write passes on the value's history, which raises if it is differentiated.
        with torch.no_grad() if at in untracked else contextlib.nullcontext():
            arguments[at].copy_(outputs[count + number])
    return outputs[:count]


class Trainable(nn.Module):
    #: A ``Gradients``, for a graph that shares the weights of the model that it was compiled from.
    _gradients: Any = None
    #: ``training`` cannot tell, since it starts as True.
    _was_told_to_train = False

    def train(self: _Module, mode: bool = True) -> _Module:
        self._was_told_to_train = mode
        return nn.Module.train(self, mode)

    def _with_gradients(self, run: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        if is_dynamo_compiling() or self._gradients is None:
            return run(arguments)
        return self._gradients.call(run, arguments, self._was_told_to_train)


class GraphModule(Trainable):
    """A graph that runs in one native call. Only ``compile`` and ``load_graph`` make one.

    It takes its inputs by position or by name, and returns one tensor or a tuple of them. Each call
    reads the weights that the module has at that moment.
    """

    def __init__(self, graph: _native.Graph, weights: Sequence[Tensor]) -> None:
        super().__init__()
        self._attach(graph)
        for path, weight in zip(self._weight_paths, weights, strict=True):
            add_weight(self, path, weight)

    def _attach(self, graph: _native.Graph) -> None:
        if graph.is_for_cuda and torch.cuda.is_available():
            torch.cuda.init()  # Python's side has deferred work of its own, such as seeding.
        self._graph = graph
        self._watch(ModelWatch())
        # Plain values, which a tracer can read.
        self._graph_name = graph.name
        self._digest = graph.digest
        self._input_names = tuple(graph.input_names)
        self._weight_paths = tuple(tuple(name.split(".")) for name in graph.weight_names)
        self._output_count = graph.output_count
        self._writes = tuple(graph.writes)

    def _watch(self, watch: ModelWatch) -> None:
        """Calls raise once the model has changed. A copy of the module watches nothing."""
        self._watched = watch
        self._fast_call = self._graph.fast_call(watch.tables())

    def _weights(self) -> list[Tensor]:
        return find_weights(self, self._graph_name, self._weight_paths)

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
        names = self._input_names
        if len(args) > len(names):
            raise self._misuse(f"it got {len(args)} inputs")
        for name in kwargs:
            if name not in names:
                raise self._misuse(f"it has no input {name!r}")
            if name in names[: len(args)]:
                raise self._misuse(f"input {name!r} is given twice")
        missing = [name for name in names[len(args) :] if name not in kwargs]
        if missing:
            listed = ", ".join(map(repr, missing))
            raise self._misuse(f"neither the call nor a params file gives {listed}")
        inputs = [*args, *(kwargs[name] for name in names[len(args) :])]
        for name, value in zip(names, inputs, strict=True):
            if not isinstance(value, (Tensor, torch.fx.Proxy)):
                raise self._misuse(f"input {name!r} is a {type(value).__name__}, not a tensor")
        return inputs

    def _misuse(self, fault: str) -> TypeError:
        listed = ", ".join(map(repr, self._input_names)) or "none"
        return TypeError(f"{self._graph_name}: {fault}. Its inputs are: {listed}.")

    def _flat_inputs(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
        """The graph's inputs for a call. A subclass whose ``forward`` takes others overrides it."""
        return self._bind(args, kwargs)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        result = None if is_dynamo_compiling() else self._fast_call(self, args, kwargs)
        if result is None:
            self._check_model()
            if not (is_dynamo_compiling() or self._watched.values):
                self._watch(self._watched)  # The change was harmless.
        elif result is not NotImplemented:
            return result
        arguments = [*self._bind(args, kwargs), *self._weights()]
        outputs = self._with_gradients(self._run, arguments)
        if self._output_count == 1:
            return outputs[0]
        return tuple(outputs[index] for index in range(self._output_count))

    def _check_model(self) -> None:
        self._watched.check(self._graph_name)
        if self._watched.formulas is not None:
            follow_formulas(self)

    def _untracked_writes(self) -> Sequence[int]:
        """Those that the model hides from autograd."""
        return ()

    def _run(self, arguments: Sequence[Tensor]) -> Sequence[Tensor]:
        """For a call that autograd, a transform or a tracer must see."""
        writes, untracked = self._writes, self._untracked_writes()
        if writes and not is_dynamo_compiling() and not has_torch_function(arguments):
            tracked = [at for at in writes if at not in untracked]
            results = self._graph.run_in_place_with_history(arguments, tracked)
            if results is not None:
                return results
        outputs = torch.ops.opbridge.run_graph.default(self._digest, arguments)
        listed = [outputs[at] for at in range(self._output_count + len(writes))]
        return write_back(arguments, writes, untracked, listed)

    def profile(self, /, *args: Any, keep_values: bool = False, **kwargs: Any) -> Profile:
        """Run the graph node by node, for each node's time and the first that gives a NaN.

        With ``keep_values``, the result also holds a copy of everything that each node wrote. The
        model's inputs and buffers are left as they were.
        """
        self._check_model()
        arguments = [*self._flat_inputs(args, kwargs), *self._weights()]
        return profile_graph(self._graph, arguments, keep_values)

    def explain(self) -> str:
        """The graph's steps, and the memory that a run needs."""
        return self._graph.explain().decode(errors="backslashreplace")

    def save(self, path: StrPath) -> None:
        """Write the graph, its kernels and its current weights to one file, for ``load_graph``.

        If this fails, a file that was at ``path`` is left whole.
        """
        self._check_model()
        self._graph.save(os.fsencode(path), self._weights())

    def extra_repr(self) -> str:
        return f"{self._graph_name!r}, inputs={self._input_names}, outputs={self._output_count}"

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        del state["_fast_call"], state["_watched"]
        return state | {"_graph": _GraphInTransit(self._graph)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._attach(state["_graph"].graph)


class _GraphInTransit:
    """A graph is immutable, so copies share it. A pickle holds its bundle, without the weights."""

    def __init__(self, graph: _native.Graph) -> None:
        self.graph = graph

    def __deepcopy__(self, memo: object) -> "_GraphInTransit":
        return self

    def __getstate__(self) -> tuple[Any, ...]:
        graph = self.graph
        return _PICKLE_VERSION, graph.to_bytes(), os.fsencode(graph.name), graph.uses_cuda_graphs

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if state[0] != _PICKLE_VERSION:
            raise RuntimeError(
                f"This pickled graph has version {state[0]}, but this opbridge reads version "
                f"{_PICKLE_VERSION}. Upgrade opbridge."
            )
        bundle, name, cuda_graph = state[1:]
        graph = _native.Graph.from_bytes(bundle, name)
        self.graph = graph.with_cuda_graphs() if cuda_graph else graph
