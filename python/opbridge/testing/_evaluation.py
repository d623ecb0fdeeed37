"""Calls an op or its reference, and differentiates the call as often as asked."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opbridge.testing._cases import Case, is_inexact

#: Copies an input or an incoming gradient to where the function wants it.
Place = Callable[[Tensor], Tensor]


class Key(NamedTuple):
    """Order 0 is an output or a `mut` tensor. Any other is a derivative with respect to `name`."""

    name: str
    order: int = 0

    def __str__(self) -> str:
        if self.order < 2:
            return f"the gradient of '{self.name}'" if self.order else f"'{self.name}'"
        return f"the derivative of order {self.order} for '{self.name}'"


Results = dict[Key, Tensor | None]


@dataclass(frozen=True)
class Order:
    """One backward pass, from the results of the pass before it. For `y = f(x)`:

    1. roots {y: grad_y},           leaves [x]
    2. roots {grad_x: grad_grad_x}, leaves [x, grad_y]
    """

    #: The results that are differentiated, each with the name of its incoming gradient.
    roots: Mapping[str, str]
    leaves: Sequence[str]


@dataclass(frozen=True)
class Evaluation:
    function: Callable[..., Any]
    outputs: Sequence[str]
    orders: Sequence[Order]

    def __call__(self, case: Case, place: Place) -> Results:
        case = case.map(lambda _, x: place(x))
        leaves = require_grad(case) if self.orders else {}
        torch.manual_seed(0)
        returned = case.call(self.function)
        values = [returned] if len(self.outputs) == 1 else returned if self.outputs else []
        outputs = dict(zip(self.outputs, values, strict=True))
        written = {name: x for name, parameter, x in case.tensors() if parameter.mut}
        results = {Key(name): x for name, x in (outputs | written).items()}
        return results | self._derivatives(outputs, leaves, place)

    def _derivatives(
        self, values: Mapping[str, Tensor | None], leaves: dict[str, Tensor], place: Place
    ) -> Results:
        results: Results = {}
        random = torch.Generator().manual_seed(0)
        for number, order in enumerate(self.orders, 1):
            goes_on = number < len(self.orders)
            roots = {seed: y for of, seed in order.roots.items() if is_inexact(y := values.get(of))}
            seeds = {n: place(_seed(y, random)).requires_grad_(goes_on) for n, y in roots.items()}
            wanted = {name: leaves[name] for name in order.leaves if roots and name in leaves}
            grads = _gradients(roots, seeds, wanted, goes_on)
            results |= {Key(name, number): grad for name, grad in grads.items()}
            values = {f"grad_{name}": grad for name, grad in grads.items()}
            leaves = leaves | seeds
        return results


def require_grad(case: Case) -> dict[str, Tensor]:
    return {
        name: x.requires_grad_()
        for name, parameter, x in case.tensors()
        if parameter.has_gradient and is_inexact(x)
    }


def _seed(y: Tensor, random: torch.Generator) -> Tensor:
    """Every dtype holds these values exactly. 0 and 1 are left out, since they hide faults."""
    values = torch.tensor([-1.75, -1.25, -0.75, -0.5, 0.5, 0.75, 1.25, 1.5], device="cpu")

    def draw() -> Tensor:
        return values.take(torch.randint(len(values), y.shape, generator=random, device="cpu"))

    return (torch.complex(draw(), draw()) if y.is_complex() else draw()).to(y.dtype)


def _gradients(
    roots: Mapping[str, Tensor], seeds: Mapping[str, Tensor], leaves: dict[str, Tensor], keep: bool
) -> dict[str, Tensor]:
    live = [name for name, y in roots.items() if y.requires_grad]
    grads: Sequence[Tensor | None] = [None] * len(leaves)
    if live and leaves:
        ys, incoming = [roots[name] for name in live], [seeds[name] for name in live]
        xs = list(leaves.values())
        grads = torch.autograd.grad(ys, xs, incoming, create_graph=keep, allow_unused=True)
    return {
        name: torch.zeros_like(x) if grad is None else grad
        for (name, x), grad in zip(leaves.items(), grads, strict=True)
    }
