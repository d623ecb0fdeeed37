"""What ``opbridge.compile`` gives for a model that cannot be one native graph."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from torch import Tensor, nn

from opbridge._compiler.split import number_as_tensor
from opbridge._convention import Convention
from opbridge._graph import GraphModule, add_weight, find_weights
from opbridge._library import StrPath


class SplitModule(nn.Module):
    """Compiled graphs, with PyTorch running the nodes between them."""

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
    ) -> None:
        """Positions count the inputs, then the weights, then the constants.

        ``gate`` computes nothing, but checks the inputs that ``gated`` lists with their readings.
        ``order`` lists what ``body`` takes.
        """
        super().__init__()
        self._name, self._convention, self._obstacles = name, convention, obstacles
        self._gated, self._order, self._constants = gated, order, constants
        # In a tuple, so that they are no children.
        self._parts = (gate, body)
        self._result_spec: Any = None
        self._weight_paths = [tuple(name.split(".")) for name in weights]
        for path, weight in zip(self._weight_paths, weights.values(), strict=True):
            add_weight(self, path, weight)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        gate, body = self._parts
        inputs = self._convention.flatten(self._name, args, kwargs)
        given = [*inputs, *find_weights(self, self._weight_paths), *self._constants]
        gate(*(_reading(given[at], reading) for at, reading in self._gated))
        outputs = body(*(None if at is None else given[at] for at in self._order))
        return self._convention.finish(self._name, given, outputs, self._result_spec)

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


def _reading(value: Any, reading: tuple[Any, ...] | None) -> Any:
    if reading is None:
        return value
    return number_as_tensor(getattr(value, reading[0])(*reading[1:]) if reading else value)
