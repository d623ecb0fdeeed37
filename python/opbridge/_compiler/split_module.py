"""What ``opbridge.compile`` gives for a model that cannot be one native graph."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from opbridge._compiler.aliasing import refuse_shared_memory
from opbridge._compiler.split import number_as_tensor
from opbridge._convention import Convention
from opbridge._graph import GraphModule, Trainable, add_weight, find_weights, write_back
from opbridge._layouts import shares_memory
from opbridge._library import StrPath
from opbridge._model_watch import ModelWatch, follow_formulas


class _NoDerivative(torch.autograd.Function):
    """Makes a result depend on ``sources``, through a derivative that raises."""

    generate_vmap_rule = True

    @staticmethod
    def forward(graph: str, result: Tensor, *sources: Tensor) -> Tensor:
        return result.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        ctx.graph = inputs[0]

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> NoReturn:
        raise RuntimeError(
            f"{ctx.graph}: a derivative is needed, but the graph has only a forward pass. Detach "
            "its inputs, or run it under torch.no_grad()."
        )


class SplitModule(Trainable):
    """Compiled graphs, with PyTorch running the nodes between them."""

    _alternatives: Sequence["SplitModule"] = ()
    _default_dtype: torch.dtype | None = None
    _watched = ModelWatch()

    def __init__(
        self,
        name: str,
        convention: Convention,
        *,
        gate: GraphModule,
        gated: Sequence[tuple[int, tuple[Any, ...] | None]],
        body: nn.Module,
        order: Sequence[int | None],
        weights: Mapping[str, Tensor],
        constants: Sequence[Any],
        obstacles: Sequence[str],
        alternatives: Sequence["SplitModule"],
    ) -> None:
        """Positions count the inputs, then the weights, then the constants.

        ``gate`` computes nothing, but checks the inputs that ``gated`` lists with their readings.
        ``order`` lists what ``body`` takes. ``alternatives`` are for shapes that ``gate`` refuses.
        """
        super().__init__()
        self._name, self._convention, self._obstacles = name, convention, obstacles
        self._gated, self._order, self._constants = gated, order, constants
        # In a tuple, so that they are no children.
        self._parts = (gate, body)
        self._alternatives = tuple(alternatives)
        self._default_dtype = torch.get_default_dtype()
        self._result_spec: Any = None
        self._weight_paths = [tuple(name.split(".")) for name in weights]
        for path, weight in zip(self._weight_paths, weights.values(), strict=True):
            add_weight(self, path, weight)

    def _watch(self, watch: ModelWatch) -> None:
        self._watched = watch

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        state.pop("_watched", None)
        return state

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        inputs = self._convention.flatten(self._name, args, kwargs)
        self._watched.check(self._name)
        if self._watched.formulas is not None:
            follow_formulas(self)
        arguments = [*inputs, *find_weights(self, self._name, self._weight_paths)]
        self._convention.check(self._name, arguments, self.training)
        if self._default_dtype not in (None, torch.get_default_dtype()):
            raise RuntimeError(
                f"{self._name}: PyTorch runs parts of it, and its default dtype is no longer "
                f"{self._default_dtype}. Set that again, or compile the graph again."
            )
        writes = self._convention.writes
        if writes and not torch.compiler.is_compiling():
            names = [*self._convention.input_names(), *map(".".join, self._weight_paths)]
            named = dict(zip(names, arguments, strict=True))
            refuse_shared_memory(self._name, named, [names[at] for at in writes])
        chosen = self._choose(arguments)

        def run(given: Sequence[Any]) -> Sequence[Any]:
            outputs = [self._settle(x, given) for x in chosen._compute(given)]
            return write_back(given, writes, self._convention.untracked, outputs)

        results = self._with_gradients(run, arguments)
        return chosen._convention.build(results, chosen._result_spec)

    def _choose(self, arguments: Sequence[Any]) -> "SplitModule":
        try:
            self._check_sizes(arguments)
        except RuntimeError:
            for other in self._alternatives:
                with contextlib.suppress(RuntimeError):
                    other._check_sizes(arguments)
                    return other
            raise
        return self

    def _check_sizes(self, arguments: Sequence[Any]) -> None:
        self._parts[0](*(_reading(arguments[at], reading) for at, reading in self._gated))

    def _compute(self, arguments: Sequence[Any]) -> Any:
        """With the casts that were traced, and no others."""
        given = [*arguments, *self._constants]
        with torch.no_grad(), torch._C._DisableAutocast():
            outputs = self._parts[1](*(None if at is None else given[at] for at in self._order))
            return [x.clone() if _is_among(x, given) else x for x in outputs]

    def _settle(self, result: Any, arguments: Sequence[Any]) -> Any:
        sources = [x for x in arguments if isinstance(x, Tensor) and x.requires_grad]
        if sources and isinstance(result, Tensor) and torch.is_grad_enabled():
            return _NoDerivative.apply(self._name, result, *sources)
        return result

    def explain(self) -> str:
        graphs = [part for part in self._parts[1].children() if isinstance(part, GraphModule)]
        lines = [f"PyTorch runs {obstacle}\n" for obstacle in self._obstacles]
        return "".join(lines + [graph.explain() for graph in graphs])

    def profile(self, /, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            f"{self._name}: it has no profile of its own, since PyTorch runs {self._obstacles[0]}. "
            "Call it under torch.profiler, which shows its nodes."
        )

    def save(self, path: StrPath) -> None:
        raise RuntimeError(
            f"{self._name}: it cannot be saved, since it needs Python for {self._obstacles[0]}. "
            "Compile the parts before and after that, and save those."
        )


def _is_among(result: Any, given: Sequence[Any]) -> bool:
    tensors = (x for x in given if isinstance(x, Tensor))
    return isinstance(result, Tensor) and any(shares_memory(result, x) for x in tensors)


def _reading(value: Any, reading: tuple[Any, ...] | None) -> Any:
    if reading is None:
        return value
    return number_as_tensor(getattr(value, reading[0])(*reading[1:]) if reading else value)
