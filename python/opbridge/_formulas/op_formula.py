"""Puts a formula behind an op, keeps it current, and opens it for tracers."""

import contextlib
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from opbridge import _native
from opbridge._formulas import for_onnx
from opbridge._formulas.captures import Captures, TooManyObjectsError
from opbridge._formulas.code import package_of
from opbridge._formulas.declared import Declared
from opbridge._formulas.dependencies import FORMULAS, Dependencies, hook, is_collected, note_call
from opbridge._formulas.derivatives import Tensors
from opbridge._formulas.op_function import OpFunction
from opbridge._formulas.parameters import assemble, bind, check_takes
from opbridge._formulas.source import Source
from opbridge._formulas.trace import Settings
from opbridge._modes import is_recorded

#: Those of the user, by their ops' names.
_functions: dict[str, Callable[..., Any]] = {}


def digest_of_formulas() -> str:
    """For torch.compile's disk caches, which know an op only by its name."""
    digests = []
    for op, function in sorted(_functions.items()):
        with contextlib.suppress(TooManyObjectsError):  # No call of that op gets as far as a cache.
            digests.append((op, Captures(function).digest))
    return hashlib.sha256(repr(digests).encode()).hexdigest()[:16] if digests else ""


class OpFormula:
    """One formula, for as long as what it reads from Python stays as it is."""

    def __init__(self, op: _native.Op, function: Callable[..., Any]) -> None:
        self._op, self._function = op, function
        self._name: str = op._overload.name()
        self._dependencies = Dependencies(function)
        self._body = OpFunction(self._name, function, self._dependencies)
        self._backwards = 0
        while self._name + "_backward" * (self._backwards + 1) in hook("arguments").definitions:
            self._backwards += 1

    def install(self, is_news: bool) -> None:
        check_takes(self._name, self._function, self._body.inputs)
        writes = any(each.mut for each in self._body.inputs)
        pure = self._body.flat_on_copies if writes else None
        source: Any = Source(self._body.flat, Settings(self._name), self._dependencies, pure)
        if self._backwards > 1 and not writes:
            source = Declared(source, self._as_declared, 0, self._backwards)
        FORMULAS[self._name] = self._dependencies
        self._dependencies.add_op(self._name)
        self._dependencies.on_new_tables = self._watch
        self._watch(self._dependencies.tables())
        if package_of(getattr(self._function, "__module__", None)) != "opbridge":
            _functions[self._name] = self._function
        hook("arguments").set_opener(self._name, self._open)
        vars(self._op)["_reference"] = self._reference
        _native.Formula(source).stand_behind(self._name, is_news)

    def _watch(self, tables: list[Any]) -> None:
        if FORMULAS[self._name] is self._dependencies:
            self._op._watch(tables)

    def _bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any] | None:
        return bind(self._op._overload._schema, self._body.inputs, args, kwargs)

    def _as_declared(self, tensors: Tensors, scalars: Sequence[Any]) -> Tensors:
        return _native.call_as_declared(self._name, assemble(self._body.inputs, tensors, scalars))

    def _reference(self, *args: Any, **kwargs: Any) -> Any:
        values = self._bind(args, kwargs)
        if values is None:
            raise TypeError(f"{self._name}: the arguments do not fit {self._op._overload._schema}.")
        return self._body.reference(values)

    def _open(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Sees each call that does not take the native way in."""
        if self._op._is_undisturbed():
            return NotImplemented
        if not self._dependencies.are_current():
            fresh = OpFormula(self._op, self._function)
            fresh.install(is_news=False)
            return fresh._open(args, kwargs)
        self._watch(self._dependencies.tables())  # Any change was harmless.
        if not (is_recorded() or (torch._C._is_tracing() and for_onnx.is_exporting())):
            if self._name in _functions and torch.compiler.is_compiling():
                self._dependencies.captures()
                self._dependencies.guard_compiled_caller()
            return NotImplemented
        values = self._bind(args, kwargs)
        if values is None or not (for_onnx.is_exporting() or self._stands_alone(values)):
            return NotImplemented
        note_call(self._name)
        results = self._body_for_onnx(values) if for_onnx.is_exporting() else self._body(values)
        return results[0] if len(results) == 1 else tuple(results) or None

    def _body_for_onnx(self, values: list[Any]) -> list[Tensor | None]:
        if self._needs_fixed_numbers(values):
            for_onnx.refuse_branch(self._name)
        with for_onnx.without_branches(self._name):
            return self._body(for_onnx.with_sizes_checked(self._body.inputs, values))

    def _needs_fixed_numbers(self, values: Sequence[Any]) -> bool:
        leaves = pytree.tree_leaves(values)
        numbers = leaves + [size for x in leaves if isinstance(x, Tensor) for size in x.shape]
        is_symbolic = any(isinstance(x, torch.SymInt | torch.SymFloat) for x in numbers)
        return is_symbolic and self._dependencies.needs_plain_numbers()

    def _stands_alone(self, values: Sequence[Any]) -> bool:
        """Whether no kernel or declared backward would take part, nor a subclass's own rule."""
        tensors = [x for x in pytree.tree_leaves(values) if isinstance(x, Tensor)]
        if any(map(is_traceable_wrapper_subclass, tensors)) or (
            self._backwards and _may_differentiate(tensors)
        ):
            return False
        # Export would drop a custom backward. A graph of ours takes its derivatives from the model.
        is_exported = torch.compiler.is_exporting() and not is_collected()
        if is_exported and self._dependencies.captures().has_own_backward:
            return False
        if self._needs_fixed_numbers(values):
            return False
        return _native.server_of(self._name, values) == "formula"


def _may_differentiate(tensors: Sequence[Tensor]) -> bool:
    is_tracked = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    return is_tracked or torch._C._are_functorch_transforms_active()
