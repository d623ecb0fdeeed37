"""Runs one case through an op and its reference, and reduces a case that fails."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from opbridge.testing._cases import LAYOUTS, Case, widen
from opbridge.testing._description import Description
from opbridge.testing._evaluation import Evaluation, Order, Place, Results
from opbridge.testing._tolerance import Tolerance


@dataclass
class Fault(Exception):
    """A smaller input counts as the same failure if it has the same `subject`."""

    subject: str
    detail: str


class Refusal(Exception):
    """The reference raised, so the case makes no sense."""


def _refusal(error: Exception) -> Refusal:
    return Refusal(f"{type(error).__name__}: {error}".partition("\n")[0])


@contextlib.contextmanager
def _audited() -> Iterator[None]:
    torch.ops.opbridge._audit(True)
    try:
        yield
    except Exception as error:
        raise Fault("a call failed", str(error)) from error
    finally:
        torch.ops.opbridge._audit(False)


@dataclass(frozen=True)
class Comparison:
    op: Description
    overload: Callable[..., Any]
    reference: Callable[..., Any]
    rtol: float | None
    atol: float | None
    orders: Sequence[Order] = ()

    def expect(self, case: Case, place: Place = torch.clone) -> Results:
        evaluate = Evaluation(self.reference, list(self.op.outputs), self.orders)
        return evaluate(case.map(lambda _, x: widen(x)), place)

    def run(self, case: Case, orders: Sequence[Order]) -> Results:
        evaluate = Evaluation(self.overload, list(self.op.outputs), orders)
        with _audited():
            return evaluate(case, lambda x: LAYOUTS[case.layout](x.to(case.device)))

    def error_of(self, case: Case, orders: Sequence[Order]) -> str:
        try:
            self.run(case, orders)
        except Fault as fault:
            return fault.detail.partition("\n")[0]
        return ""

    def check(self, case: Case) -> Results:
        """Returns what was compared, or raises a Fault or a Refusal."""
        try:
            expected = self.expect(case)
        except Exception as error:
            raise _refusal(error) from error
        actual = self.run(case, self.orders)
        tolerance = Tolerance(lambda place: self.expect(case, place), self.rtol, self.atol)
        for key in expected | actual:
            if detail := tolerance.mismatch(key, actual.get(key), expected.get(key)):
                raise Fault(f"{key} differs from the reference", detail)
        for axis in self.row_axes(case):
            self._check_rows(case, axis, actual, tolerance)
        return actual

    def row_axes(self, case: Case) -> list[int]:
        """The axes of `...` that `@rowwise` lets us split, counted from the last."""
        sizes = case.sizes() if self.op.rowwise else {}
        return [axis for axis, size in sizes.items() if isinstance(axis, int) and size > 1]

    def _check_rows(self, case: Case, axis: int, whole: Results, tolerance: Tolerance) -> None:
        """Each half must come out as it does alone."""
        size = case.sizes()[axis]
        parameters = {**self.op.inputs, **self.op.outputs}
        halves = range(size // 2), range(size // 2, size)
        first, second = (self.run(case.take(axis, half), ()) for half in halves)
        for key in first:
            if parts := [x for x in (first[key], second[key]) if x is not None]:
                joined = torch.cat(parts, axis - len(parameters[key.name].axes))
                if detail := tolerance.mismatch(key, joined, whole[key]):
                    subject = f"it is marked @rowwise, but a row of {key} depends on others"
                    raise Fault(subject, detail)

    def check_formula_in_a_batch(self, case: Case) -> None:
        """A kernel sees `...` as one axis, but a formula sees the axis that `vmap` adds."""
        assert self.op.formula is not None
        formula = replace(self, reference=self.op.formula, orders=())
        try:
            alone, batch = formula.expect(case), formula.expect(case.stacked())
        except Exception as error:
            raise _refusal(error) from error
        tolerance = Tolerance(lambda place: formula.expect(case, place), None, None)
        for key, both in batch.items():
            first = both[0] if both is not None and both.dim() else both
            if detail := tolerance.mismatch(key, first, alone[key]):
                subject = f"it is marked @rowwise, but its formula's {key} changes with the rank"
                raise Fault(subject, f"Count the formula's axes from the last.\n{detail}")

    def reduce(self, case: Case, fault: Fault) -> tuple[Case, Fault]:
        for smaller in case.simplifications():
            try:
                self.check(smaller)
            except Refusal:
                continue
            except Fault as found:
                if found.subject == fault.subject:
                    return self.reduce(smaller, found)
        return case, fault
