"""Takes each sample through every variant of an op, and keeps count of what was checked."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, overload

import torch

from opbridge.testing._cases import Case
from opbridge.testing._comparison import Comparison, Fault, Refusal
from opbridge.testing._derivatives import (
    declared_orders,
    demand_gradients,
    reachable_orders,
    undeclared,
)
from opbridge.testing._description import Description, Sample, Variant, describe
from opbridge.testing._evaluation import Results, require_grad
from opbridge.testing._report import Report, Skip, Tally


@overload
def check_op(
    op: Callable[..., Any],
    reference: Callable[..., Any] | None = None,
    samples: Iterable[Sample] = ...,
    *,
    rtol: float | None = None,
    atol: float | None = None,
) -> Report: ...


@overload
def check_op(
    op: Callable[..., Any],
    samples: Iterable[Sample],
    /,
    *,
    rtol: float | None = None,
    atol: float | None = None,
) -> Report: ...


def check_op(
    op: Callable[..., Any],
    reference: Callable[..., Any] | Iterable[Sample] | None = None,
    samples: Iterable[Sample] | None = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
) -> Report:
    """Raise AssertionError, with the smallest failing input, unless ``op`` acts as ``reference``.

    A sample is a tuple of arguments, or a dict of keyword arguments. Each is tried in all the
    module's dtypes and on all its devices that are present, in several layouts, with empty and odd
    sizes, and to every declared order of derivative. ``reference`` is the op's formula unless it is
    given. It gets float64 CPU tensors, writes those that are ``mut``, and should raise for inputs
    that make no sense; those are skipped. Each element has its own tolerance, unless ``rtol`` and
    ``atol`` are given. The report says what was checked and what was skipped.
    """
    if not (reference is None or callable(reference)):
        if samples is not None:
            raise TypeError("check_op: the reference is not callable. Pass it before the samples.")
        reference, samples = None, reference
    target = _overload_of(op)
    facts = describe(target.name())
    given = list(() if samples is None else samples)
    tensors = (each for sample in given for each in facts.read(sample).tensors())
    facts = describe(
        target.name(), {parameter.name for _, parameter, x in tensors if x.requires_grad}
    )
    comparison = Comparison(facts, target, _reference_for(facts, reference), rtol, atol)
    cases = [facts.read(sample) for sample in given]
    if not cases:
        raise ValueError("check_op: there are no samples. Give at least one tuple of arguments.")
    return _Checker(comparison).check(cases)


def _overload_of(op: Any) -> Any:
    found = getattr(op, "_overload", None) or getattr(op, "default", op)
    if not isinstance(found, torch._ops.OpOverload):
        raise TypeError(f"check_op: {op!r} is not an op. Pass lib.name or torch.ops.ns.name.")
    return found


def _reference_for(op: Description, given: Callable[..., Any] | None) -> Callable[..., Any]:
    reference = op.formula if given is None else given
    if reference is None:
        raise TypeError(
            f"check_op: {op.name} has no formula to be compared with. Give it one, or pass a "
            "function in plain PyTorch: check_op(op, reference, samples)."
        )
    return reference


class _Checker:
    def __init__(self, comparison: Comparison) -> None:
        self.comparison, self.op, self.tally = comparison, comparison.op, Tally()

    def check(self, samples: Sequence[Case]) -> Report:
        variants = self.present_variants()
        uses_gpus = any(variant.device == "cuda" for variant in variants)
        gpus = range(torch.cuda.device_count() if uses_gpus else 0)
        with torch.random.fork_rng(gpus), torch.enable_grad():
            for number, sample in enumerate(samples):
                self.check_sample(f"sample {number}", sample, variants)
        if not self.tally.cases:
            raise ValueError(
                f"check_op: the reference refused every case of {self.op.name}. Give samples that "
                f"make sense in the op's dtypes.\n{self.tally.report(self.op.name)}"
            )
        if self.op.rowwise and not self.tally.rowwise:
            self.tally.skipped.append(Skip("@rowwise", "no case has two rows along ..."))
        return self.tally.report(self.op.name)

    def present_variants(self) -> list[Variant]:
        present = [v for v in self.op.variants if v.device == "cpu" or torch.cuda.is_available()]
        if not present:
            raise ValueError(f"check_op: {self.op.name} needs a GPU. Skip the test here.")
        if len(present) < len(self.op.variants):
            self.tally.skipped.append(Skip("cuda", "there is no GPU"))
        return present

    def check_sample(self, title: str, given: Case, variants: Sequence[Variant]) -> None:
        sample = given.map(lambda _, x: x.detach().cpu())
        comparison = replace(self.comparison, orders=declared_orders(self.op, sample))
        expected = comparison.expect(sample)  # Only the inputs that we derive may be refused.
        demand_gradients(self.op, given, expected)
        self.tally.skipped += undeclared(self.op, sample, expected)
        for variant in variants:
            self.check_variant(title, sample.cast(variant.device, variant.dtypes), comparison)
        if self.op.rowwise and self.op.formula is not None:
            self.check_rank(title, sample)
        for device in dict.fromkeys(variant.device for variant in variants):
            self.opcheck(sample, [variant for variant in variants if variant.device == device])

    def check_variant(self, title: str, sample: Case, comparison: Comparison) -> None:
        error_of = functools.partial(comparison.error_of, sample)
        orders, skipped = reachable_orders(comparison.orders, error_of)
        self.tally.skipped += skipped
        comparison = replace(comparison, orders=orders)
        for variation, case in sample.variations():
            try:
                self.count(case, comparison.check(case))
            except Refusal as refusal:
                why = f"the reference raised {refusal}"
                self.tally.skipped.append(Skip(f"{title} {variation}", why))
            except Fault as fault:
                smallest, found = comparison.reduce(case, fault)
                raise AssertionError(
                    f"{self.op.name}: {found.subject}.\n{found.detail}\n\n"
                    f"The smallest failing input, {smallest}"
                ) from None

    def check_rank(self, title: str, sample: Case) -> None:
        try:
            self.comparison.check_formula_in_a_batch(sample)
        except Refusal as refusal:
            self.tally.skipped.append(Skip(f"{title} with one more axis", f"it raised {refusal}"))
        except Fault as fault:
            message = f"{self.op.name}: {fault.subject}.\n{fault.detail}\n\nThe input, {sample}"
            raise AssertionError(message) from None

    def count(self, case: Case, results: Results) -> None:
        self.tally.cases += 1
        self.tally.devices.append(case.device)
        self.tally.dtypes += (str(x.dtype).removeprefix("torch.") for _, _, x in case.tensors())
        self.tally.rowwise |= bool(self.comparison.row_axes(case))
        for name, order in results:
            if order:
                self.tally.derivatives.setdefault(order, []).append(name)

    def opcheck(self, sample: Case, variants: Sequence[Variant]) -> None:
        """Runs in one of `variants`, which have one device."""
        device = variants[0].device
        usable = [v for v in variants if not any("float8" in name for name in v.dtypes.values())]
        if not usable:
            self.tally.skipped.append(Skip(f"opcheck on {device}", "it cannot compare float8"))
            return
        case = sample.cast(device, usable[-1].dtypes)
        ready = case.map(lambda _, x: x.to(device, copy=True))
        if all(parameter.has_gradient for parameter in self.op.outputs.values()):
            require_grad(ready)
        target: Any = self.comparison.overload
        try:
            ready.call(lambda *args, **kwargs: torch.library.opcheck(target, args, kwargs))
        except Exception as error:
            raise AssertionError(f"{self.op.name}: {error}\n\nThe input, {case}") from error
        self.tally.opcheck.append(device)
