"""A function's derivatives, as functions of the same kind. ``formulas/formula.h`` has their forms.

PyTorch does the differentiating. Each result can itself be differentiated, traced or batched.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

Tensors = Sequence[Tensor | None]
#: Takes tensors and scalars.
Function = Callable[[Tensors, Sequence[Any]], Tensors]
Mask = Sequence[bool]


def _spread(
    mask: Iterable[bool], chosen: Iterable[Any], others: Tensors | None = None
) -> list[Any]:
    """``chosen`` goes where the mask is set, and ``others`` or None elsewhere."""
    take = iter(chosen).__next__
    return [take() if flag else others and others[at] for at, flag in enumerate(mask)]


def _picked(mask: Iterable[bool], items: Iterable[Any]) -> list[Any]:
    return [item for flag, item in zip(mask, items, strict=True) if flag]


def _has_tangent(x: Tensor) -> bool:
    return forward_ad.unpack_dual(x).tangent is not None


def nodes_between(results: Iterable[Tensor | None], ends: Iterable[Tensor | None]) -> list[Any]:
    seen = {None, *(x.grad_fn for x in ends if x is not None)}
    found: list[Any] = list({y.grad_fn for y in results if y is not None} - seen)
    seen.update(found)
    for node in found:
        fresh = {following for following, _ in node.next_functions} - seen
        found += fresh
        seen |= fresh
    return found


def _pull_back(
    name: str,
    function: Callable[..., tuple[Tensors, Tensors]],
    primals: Sequence[Tensor],
    others: Tensors,
) -> Tensors:
    """``function`` gives its results and a gradient or None for each. This gives the primals'.

    It also reads ``others``, whose history is no part of it.
    """
    seeds: list[Tensor] = []
    keeps_history = torch.is_grad_enabled()

    def seeded(*leaves: Tensor) -> list[Tensor]:
        results, given = function(*leaves)
        if any(
            node.name().endswith("::Error") for node in nodes_between(results, [*leaves, *others])
        ):
            raise RuntimeError(
                f"{name}: it calls a function that is once_differentiable, and so has no such "
                "derivative. Write that function's backward with PyTorch's ops."
            )
        pairs = zip(results, given, strict=True)
        counts = [y is not None and seed is not None and y.requires_grad for y, seed in pairs]
        seeds.extend(_picked(counts, given))
        return _picked(counts, results)

    # Only torch.func can differentiate inside its own transforms, or keep a tangent.
    if torch._C._are_functorch_transforms_active() or any(map(_has_tangent, primals)):
        zero = primals[0].new_zeros(())  # It takes no function without a result.
        pull = torch.func.vjp(lambda *leaves: [*seeded(*leaves), zero], *primals)[1]
        grads: Tensors = pull([*seeds, zero])
        return grads
    with torch.enable_grad():
        # Two arguments may be one tensor, or one may come from another. Each needs its own node.
        leaves = [
            x.view_as(x) if x.requires_grad and keeps_history else x.detach().requires_grad_()
            for x in primals
        ]
        roots = seeded(*leaves)
    if not roots:
        return [None] * len(primals)
    return torch.autograd.grad(roots, leaves, seeds, create_graph=keeps_history, allow_unused=True)


def reverse(name: str, function: Function, wanted: Mask) -> Function:
    def run(tensors: Tensors, scalars: Sequence[Any]) -> Tensors:
        inputs, seeds = tensors[: len(wanted)], tensors[len(wanted) :]

        def call(*primals: Tensor) -> tuple[Tensors, Tensors]:
            return function(_spread(wanted, primals, inputs), scalars), seeds

        return _spread(wanted, _pull_back(name, call, _picked(wanted, inputs), tensors))

    return run


def with_gradients(name: str, function: Function, wanted: Mask, seeded: Mask) -> Function:
    """Gives the results, a stand-in for the seed of each, and the gradients. Only for tracing."""

    def run(tensors: Tensors, scalars: Sequence[Any]) -> Tensors:
        made: list[Tensor | None] = []

        def call(*primals: Tensor) -> tuple[Tensors, Tensors]:
            results = function(_spread(wanted, primals, tensors), scalars)
            blanks = (
                torch.empty(y.shape, dtype=y.dtype, device=y.device)
                for y in _picked(seeded, results)
            )
            made.extend(
                [*(y if y is None else y.detach() for y in results), *_spread(seeded, blanks)]
            )
            return results, made[len(results) :]

        grads = _pull_back(name, call, _picked(wanted, tensors), tensors)
        return [*made, *_spread(wanted, grads)]

    return run


class _HiddenSteps(TorchFunctionMode):
    """Notices the steps that reverse mode leaves out, but that would pass a tangent on."""

    were_seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func is torch.autograd.grad:
            self.were_seen |= not kwargs.get("create_graph")
        elif not torch.is_grad_enabled() and getattr(func, "__name__", "") not in (
            "detach",
            "__get__",
        ):
            inputs, outputs = (
                [x for x in tree_leaves(each) if isinstance(x, Tensor)]
                for each in ((args, kwargs), result)
            )
            self.were_seen |= any(x.requires_grad for x in inputs) and any(
                y.is_floating_point() or y.is_complex() for y in outputs
            )
        return result


def forward(name: str, function: Function, moving: Mask) -> Function:
    """A backward is linear in its seeds, so its own backward is the forward derivative.

    PyTorch's forward mode cannot serve: it has one level for the process, which the caller holds.
    """

    def checked(tensors: Tensors, scalars: Sequence[Any]) -> Tensors:
        with _HiddenSteps() as hidden:
            results = function(tensors, scalars)
        if hidden.were_seen or any(
            isinstance(node, BackwardCFunction) for node in nodes_between(results, tensors)
        ):
            raise RuntimeError(
                f"{name}: forward mode cannot pass through a custom autograd.Function, a no_grad "
                "block, or autograd.grad without create_graph. Use detach(), or reverse mode."
            )
        return results

    backward = reverse(name, checked, moving)

    def run(tensors: Tensors, scalars: Sequence[Any]) -> Tensors:
        inputs, tangents = tensors[: len(moving)], tensors[len(moving) :]
        results = function(inputs, scalars)
        inexact = [y is not None and (y.is_floating_point() or y.is_complex()) for y in results]

        def call(*seeds: Tensor) -> tuple[Tensors, Tensors]:
            return _picked(moving, backward([*inputs, *_spread(inexact, seeds)], scalars)), tangents

        ones = [torch.ones_like(y) for y in _picked(inexact, results)]
        return _spread(inexact, _pull_back(name, call, ones, tensors) if ones else [])

    return run


def batched(name: str, function: Function, is_batched: Mask) -> Function:
    def run(tensors: Tensors, scalars: Sequence[Any]) -> Tensors:
        present: list[bool] = []

        def item(*rows: Tensor) -> list[Tensor]:
            results = function(_spread(is_batched, rows, tensors), scalars)
            present[:] = [y is not None for y in results]
            return _picked(present, results)

        batches = _picked(is_batched, tensors)
        try:
            stacked = torch.vmap(item)(*batches)
        except RuntimeError as error:
            # It may write a batched value into a plain tensor, or have sizes that depend on data.
            if not len(batches[0]) or "randomness" in str(error):
                raise
            items = [item(*rows) for rows in zip(*batches, strict=True)]
            stacked = [torch.stack(each) for each in zip(*items, strict=True)]
        return _spread(present, stacked)

    return run


#: In the order of ``Formula::Derivation``.
DERIVATIONS = reverse, forward, batched
