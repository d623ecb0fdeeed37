"""Compares an op with a reference, and reduces an input that fails."""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opbridge.testing._cases import LAYOUTS, Case, Parameter, tensors_in

Sample = Sequence[Any] | Mapping[str, Any] | Tensor
Results = dict[str, Tensor | None]


def check_op(
    op: Callable[..., Any],
    reference: Callable[..., Any],
    samples: Iterable[Sample],
    *,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Raise AssertionError, with the smallest failing input, unless ``op`` acts as ``reference``.

    A sample is a tuple of arguments, or a dict of keyword arguments. Each is tried in all the
    module's dtypes and on all its devices that are present, in several layouts, and with empty and
    odd sizes. ``reference`` gets float64 CPU tensors, writes those that are ``mut``, and should
    raise for inputs that make no sense; those are skipped. The tolerances follow the dtype unless
    they are given.
    """
    checker = _Checker(op, reference, rtol, atol)
    cases = list(map(checker.read, samples))
    if not cases:
        raise ValueError("check_op: there are no samples. Give at least one tuple of arguments.")
    variants = [v for v in checker.variants if v["device"] == "cpu" or torch.cuda.is_available()]
    if not variants:
        raise ValueError(f"check_op: {checker.overload.name()} needs a GPU. Skip the test here.")
    gpus = range(torch.cuda.device_count()) if variants[-1]["device"] == "cuda" else []
    with torch.random.fork_rng(gpus), torch.enable_grad():
        for case in cases:
            checker.check_sample(case, variants)


@dataclass
class _Fault(Exception):
    """A smaller input counts as the same failure if it has the same `subject`."""

    subject: str
    detail: str


@contextlib.contextmanager
def _audited() -> Iterator[None]:
    torch.ops.opbridge._audit(True)
    try:
        yield
    except RuntimeError as error:
        raise _Fault("a call failed", str(error)) from error
    finally:
        torch.ops.opbridge._audit(False)


def _widen(x: Tensor) -> Tensor:
    wide = (
        torch.complex128 if x.is_complex() else torch.float64 if x.is_floating_point() else x.dtype
    )
    return x.detach().to("cpu", wide, copy=True)


def _largest(x: Tensor) -> float:
    return (
        float((x.abs() if x.is_complex() else x).detach().double().abs().nan_to_num(0, 0, 0).max())
        if x.numel()
        else 0
    )


class _Checker:
    def __init__(
        self, op: Any, reference: Callable[..., Any], rtol: float | None, atol: float | None
    ) -> None:
        self.overload = getattr(op, "_overload", None) or getattr(op, "default", op)
        if not isinstance(self.overload, torch._ops.OpOverload):
            raise TypeError(f"check_op: {op!r} is not an op. Pass lib.name or torch.ops.ns.name.")
        facts = json.loads(torch.ops.opbridge._describe(self.overload.name()))
        self.inputs = {item["name"]: Parameter(**item) for item in facts["inputs"]}
        self.outputs = [Parameter(**item) for item in facts["outputs"]]
        self.rowwise, self.variants = facts["rowwise"], facts["variants"]
        self.reference, self.rtol, self.atol = reference, rtol, atol

    def read(self, sample: Sample) -> Case:
        values = [sample] if isinstance(sample, Tensor) else sample
        by_name = isinstance(values, Mapping)
        arguments = (
            dict(values)
            if isinstance(values, Mapping)
            else dict(zip(self.inputs, values, strict=False))
        )
        if len(arguments) < len(values) or arguments.keys() - self.inputs:
            raise TypeError(f"check_op: a sample does not fit {self.overload._schema}.")
        return Case(self.inputs, arguments, by_name).map(lambda _, x: x.detach().cpu())

    def check_sample(self, sample: Case, variants: list[dict[str, Any]]) -> None:
        self.expect(sample)  # Only the inputs that we derive may be refused.
        for variant in variants:
            for case in sample.cast(variant["device"], variant["dtypes"]).variations():
                if fault := self.find_fault(case):
                    case, fault = self.reduce(case, fault)
                    raise AssertionError(
                        f"{self.overload.name()}: {fault.subject}.\n{fault.detail}\n\n"
                        f"The smallest failing input, {case}"
                    )
        for variant in {v["device"]: v for v in variants if self.is_traceable(v)}.values():
            self.opcheck(sample.cast(variant["device"], variant["dtypes"]))

    @staticmethod
    def is_traceable(variant: dict[str, Any]) -> bool:
        """opcheck cannot compare 8-bit floats."""
        return not any(name.startswith("float8") for name in variant["dtypes"].values())

    def reduce(self, case: Case, fault: _Fault) -> tuple[Case, _Fault]:
        for smaller in case.simplifications():
            found = self.find_fault(smaller)
            if found and found.subject == fault.subject:
                return self.reduce(smaller, found)
        return case, fault

    def find_fault(self, case: Case) -> _Fault | None:
        try:
            expected = self.expect(case)
        except Exception:
            return None
        try:
            actual = self.run(case, gradients=True)
            for subject, wanted in expected.items():
                self.compare(f"{subject} differs from the reference", actual[subject], wanted, case)
            if self.rowwise:
                self.check_rows(case, actual)
        except _Fault as fault:
            return fault
        return None

    def expect(self, case: Case) -> Results:
        return self.evaluate(self.reference, case.map(lambda _, x: _widen(x)), torch.clone, True)

    def run(self, case: Case, *, gradients: bool) -> Results:
        def lay_out(x: Tensor) -> Tensor:
            return LAYOUTS[case.layout](x.to(case.device))

        with _audited():
            return self.evaluate(
                self.overload, case.map(lambda _, x: lay_out(x)), lay_out, gradients
            )

    def evaluate(
        self,
        function: Callable[..., Any],
        case: Case,
        lay_out: Callable[[Tensor], Tensor],
        gradients: bool,
    ) -> Results:
        """The outputs, the tensors that were written, and the gradients."""
        leaves = _require_grad(case) if gradients else {}
        torch.manual_seed(0)
        returned = case.call(function)
        outputs = [returned] if len(self.outputs) == 1 else returned if self.outputs else []
        named = list(zip(self.outputs, outputs, strict=True))
        results: Results = {f"'{parameter.name}'": y for parameter, y in named}
        for name, value in case.arguments.items():
            for at, x in enumerate(tensors_in(value) if self.inputs[name].mut else []):
                results[f"'{name}'" + ("" if x is value else f"[{at}]")] = x
        roots = [
            y
            for parameter, y in named
            if parameter.has_gradient and y is not None and y.requires_grad
        ]
        # Quarters, which every dtype holds exactly.
        random = torch.Generator().manual_seed(0)
        seeds = [
            lay_out((torch.randint(-4, 5, y.shape, generator=random) / 4).to(y.dtype))
            for y in roots
        ]
        grads = (
            torch.autograd.grad(roots, list(leaves.values()), seeds, allow_unused=True)
            if roots and leaves
            else [None] * len(leaves)
        )
        for (name, x), grad in zip(leaves.items(), grads, strict=True):
            results[f"the gradient of '{name}'"] = torch.zeros_like(x) if grad is None else grad
        return results

    def compare(
        self, subject: str, actual: Tensor | None, wanted: Tensor | None, case: Case
    ) -> None:
        rtol = atol = 0.0
        if actual is not None and wanted is not None:
            if actual.is_floating_point() or actual.is_complex():
                # One rounding to the stored type, and many where terms cancel.
                stored = torch.finfo(actual.dtype)
                computed = 64 * min(stored.eps, torch.finfo(torch.float32).eps)
                largest_input = max(_largest(x) for _, x in case.tensors())
                rtol = max(stored.eps, computed)
                atol = (
                    rtol * _largest(wanted)
                    + computed * min(largest_input, 1)
                    + stored.tiny * stored.eps
                )
            else:
                wanted = wanted.to(actual.dtype)
            actual, wanted = _widen(actual), _widen(wanted)
        try:
            torch.testing.assert_close(
                actual,
                wanted,
                rtol=rtol if self.rtol is None else self.rtol,
                atol=atol if self.atol is None else self.atol,
                equal_nan=True,
            )
        except (AssertionError, TypeError) as error:
            raise _Fault(subject, str(error)) from None

    def check_rows(self, case: Case, whole: Results) -> None:
        """Along each axis of `...`, each half must come out as it does alone."""
        trailing = {f"'{p.name}'": len(p.axes) for p in [*self.inputs.values(), *self.outputs]}
        for label, size in case.sizes().items():
            if not isinstance(label, int) or size < 2:
                continue
            for part in range(size // 2), range(size // 2, size):
                for name, alone in self.run(case.take(label, part), gradients=False).items():
                    if (together := whole[name]) is not None:
                        rows = together.narrow(label - trailing[name], part.start, len(part))
                        self.compare(
                            f"it is marked @rowwise, but a row of {name} depends on others",
                            alone,
                            rows,
                            case,
                        )

    def opcheck(self, case: Case) -> None:
        ready = case.map(lambda _, x: x.to(case.device, copy=True))
        if all(parameter.has_gradient for parameter in self.outputs):
            _require_grad(ready)
        try:
            ready.call(lambda *args, **kwargs: torch.library.opcheck(self.overload, args, kwargs))
        except Exception as error:
            raise AssertionError(f"{self.overload.name()}: {error}\n\nThe input, {case}") from error


def _require_grad(case: Case) -> dict[str, Tensor]:
    return {
        parameter.name: x.requires_grad_()
        for parameter, x in case.tensors()
        if parameter.has_gradient and (x.is_floating_point() or x.is_complex())
    }
