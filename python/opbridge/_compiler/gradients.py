"""Gives the results of a live graph their derivatives, through a formula of its model."""

import contextlib
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NoReturn, cast

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils.weak import TensorWeakRef

from opbridge import _native
from opbridge._compiler.model_function import ModelFunction
from opbridge._convention import Convention
from opbridge._formulas.dependencies import Dependencies
from opbridge._formulas.derivatives import Mask, Tensors
from opbridge._formulas.keeping import Keeper
from opbridge._formulas.source import Source, Wrapper
from opbridge._formulas.trace import Settings
from opbridge._graph import write_back
from opbridge._modes import is_recorded

#: Runs the graph, and gives results whose derivatives raise.
Forward = Callable[[Sequence[Any]], Sequence[Any]]


class _Replayed(Wrapper):
    """For a model that draws random numbers. Its last operand is the generator's state before that.

    A derivative computes the forward again, and must draw the same numbers.
    """

    def __init__(self, inner: Source, position: int, device: torch.device) -> None:
        super().__init__(inner)
        self._position, self._device = position, device

    @contextlib.contextmanager
    def _replaying(self, tensors: Tensors) -> Iterator[None]:
        generator, state = _generator(self._device), tensors[self._position]
        if not self.inner.settings.is_derived or state is None:
            yield
            return
        now = generator.get_state()
        generator.set_state(state)
        try:
            yield
        finally:
            generator.set_state(now)

    def run(self, tensors: Tensors, scalars: Sequence[Any]) -> Tensors:
        with self._replaying(tensors):
            return self.compiled.run(tensors, scalars)

    def open(self, tensors: Tensors, scalars: Sequence[Any], known: Tensors) -> Tensors:
        """PyTorch's own ops may draw otherwise than a graph, so a mode sees neither pass."""
        raise RuntimeError(
            f"{self.inner.settings.name}: it draws random numbers, so it has no derivative under a "
            "dispatch mode or for a tensor subclass. Use torch.compile, or compile it in eval mode."
        )

    def derive(self, how: int, mask: Mask) -> Any:
        return _Replayed(self.inner.derive(how, mask), self._position, self._device)


def _generator(device: torch.device) -> torch.Generator:
    return (
        torch.default_generator
        if device.type == "cpu"
        else torch.cuda.default_generators[device.index]
    )


class _Copies:
    """Of the tensors that are trained. No version counter shows a fused optimizer's step or a write
    through ``.data``, and eager's backward does not read every weight, as a second forward does.

    Calls whose backwards are pending share a copy, as the steps of a recurrence do.
    """

    def __init__(self) -> None:
        self._latest: dict[int, tuple[TensorWeakRef, TensorWeakRef]] = {}

    def of(self, position: int, x: Tensor) -> Tensor:
        if not (x.is_leaf and x.requires_grad):
            return x
        if position in self._latest:
            source, copy = (cast(Tensor | None, each()) for each in self._latest[position])
            if source is x and copy is not None and _have_same_values(copy, x):
                return copy
        copy = x.clone()
        self._latest[position] = TensorWeakRef(x), TensorWeakRef(copy)
        return copy


def _have_same_values(a: Tensor, b: Tensor) -> bool:
    return a.dtype == b.dtype and a.device == b.device and torch.equal(a, b)


class Gradients:
    def __init__(
        self,
        name: str,
        function: ModelFunction,
        convention: Convention,
        fixed: Container[int],
        draws: bool,
    ) -> None:
        """``fixed`` has the positions of the tensors whose sizes never vary."""
        self._function, self._convention = function, convention
        self.model_settings = function.settings
        self._settings = Settings(name, fixed, may_draw=draws)
        self._dependencies = Dependencies()
        self._formula: _native.Formula | None = None
        self._keeper: Keeper | None = None
        #: The positions among the tensors of those that the model writes.
        self._written: list[int] = []
        self._copies = _Copies()

    def __deepcopy__(self, memo: object) -> "Gradients":
        return self  # It takes the weights as arguments.

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def call(
        self, forward: Forward, arguments: Sequence[Any], was_told_to_train: bool
    ) -> Sequence[Any]:
        tensors = [x for x in arguments if isinstance(x, Tensor)]
        if not self._can_serve(tensors):
            return forward(arguments)
        scalars = [x for x in arguments if not isinstance(x, Tensor)]
        if objection := self.model_settings.objection_to_call(tensors, was_told_to_train):
            return self._refusing(f"{self._settings.name}: {objection}", forward, arguments)
        if self._formula is None or not self._dependencies.are_current():
            self._start(arguments, tensors)
        assert self._formula is not None
        if self._settings.may_draw:
            state = _generator(_device_of(tensors)).get_state()
            results = self._formula.apply([*self._for_later(tensors), state], scalars, ())
            return write_back(
                arguments, sorted(self._convention.writes), self._convention.untracked, results
            )
        if self._keeper is not None and _native.have_only_history(tensors):
            given = self._for_later(tensors) if self._keeper.recomputes else tensors
            if (outputs := self._keeper.apply(given, scalars)) is not None:
                return outputs
        kept = self._for_later(tensors)
        outputs = forward(arguments) if self._written else self._without_history(forward, arguments)
        if not all(isinstance(y, Tensor) for y in outputs):
            self._keeper = None  # Its forward gives no numbers.
        return _with_derivatives(self._formula, kept, scalars, outputs)

    def _for_later(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """For a derivative that computes the forward again."""
        is_plain = _native.have_only_history(tensors)
        return [
            x.clone() if at in self._written else self._copies.of(at, x) if is_plain else x
            for at, x in enumerate(tensors)
        ]

    def _refusing(self, message: str, forward: Forward, arguments: Sequence[Any]) -> Sequence[Any]:
        """The forward still runs, since its caller may never ask for a derivative."""

        def refuse(tensors: Tensors, scalars: Sequence[Any]) -> NoReturn:
            raise RuntimeError(message)

        tensors, outputs = [x for x in arguments if isinstance(x, Tensor)], forward(arguments)
        formula = _native.Formula(Source(refuse, self._settings, self._dependencies))
        return _with_derivatives(formula, tensors, (), outputs)

    def _can_serve(self, tensors: Sequence[Tensor]) -> bool:
        """A tracer is left with the graph, whose digest it can store."""
        if is_recorded() or not all(type(x) in (Tensor, nn.Parameter) for x in tensors):
            return False
        if torch._C._are_functorch_transforms_active():
            return not self._settings.may_draw
        is_tracked = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        return is_tracked or forward_ad._current_level >= 0

    @staticmethod
    def _without_history(forward: Forward, arguments: Sequence[Any]) -> Sequence[Any]:
        if forward_ad._current_level >= 0:
            arguments = [x.detach() if isinstance(x, Tensor) else x for x in arguments]
        with torch.no_grad():
            return forward(arguments)

    def _start(self, arguments: Sequence[Any], tensors: Sequence[Tensor]) -> None:
        places = (at for at, x in enumerate(arguments) if isinstance(x, Tensor))
        self._written = [at for at, place in enumerate(places) if place in self._convention.writes]
        self._dependencies = Dependencies()
        source: Any = self._source(self._written, len(tensors), self._dependencies)
        if self._settings.may_draw:
            source = _Replayed(source, len(tensors), _device_of(tensors))
        elif not self._written:
            source = self._keeper = Keeper(source)
        self._formula = _native.Formula(source)

    def _source(self, written: Sequence[int], count: int, dependencies: Dependencies) -> Source:
        function, settings = self._function, self._settings

        def on_copies(tensors: Any, scalars: Sequence[Any]) -> Tensors:
            dependencies.check_before_derivative(settings.name)
            given = [x.clone() if at in written else x for at, x in enumerate(tensors[:count])]
            with dependencies.collecting():
                results, ends = function(given, scalars)
            return [*results, *(ends[at] for at in written if settings.may_draw)]

        return Source(on_copies, settings, dependencies)


def _with_derivatives(
    formula: _native.Formula, tensors: Tensors, scalars: Sequence[Any], outputs: Sequence[Any]
) -> list[Any]:
    known = [y.detach() for y in outputs if isinstance(y, Tensor)]
    result = iter(formula.apply(tensors, scalars, known)).__next__
    return [result() if isinstance(y, Tensor) else y for y in outputs]


def _device_of(tensors: Sequence[Tensor]) -> torch.device:
    return next((x.device for x in tensors if x.is_cuda), torch.device("cpu"))
