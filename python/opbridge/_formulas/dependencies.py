"""All that a trace relied on in Python: a function's captures, and the ops that it called."""

import contextlib
import contextvars
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from opbridge import _native
from opbridge._formulas.captures import Captures
from opbridge._model_watch import Table


def hook(name: str) -> Any:
    """A script of bridge/hooks. The plugin runs them when it first registers an op."""
    return sys.modules[f"_opbridge_{name}"]


#: By an op's name, the dependencies of its formula, which are new when the formula is. None for an
#: op that a trace has called while it had no formula.
FORMULAS: dict[str, "Dependencies | None"] = {}
_collector: contextvars.ContextVar["Dependencies | None"] = contextvars.ContextVar(
    "opbridge", default=None
)


class Dependencies:
    def __init__(self, function: Any = None) -> None:
        self._function = function
        #: Read when the function first runs, since it may name what is defined after it.
        self._captures: Captures | None = None
        #: For each op, its definition and its formula when it was first called.
        self._ops: dict[str, tuple[Any, Dependencies | None]] = {}
        self.on_new_tables: Callable[[list[Table]], None] = lambda tables: None

    def captures(self) -> Captures:
        if self._captures is None:
            self._read_captures()
        assert self._captures is not None
        return self._captures

    def _read_captures(self) -> None:
        self._captures = Captures(self._function)
        self.on_new_tables(self.tables())

    def add_op(self, op: str) -> None:
        self._ops.setdefault(op, (hook("arguments").definitions[op], FORMULAS.setdefault(op, None)))

    def _closure(self) -> list["Dependencies"]:
        found = [self]
        for each in found:
            inner = (formula for _, formula in list(each._ops.values()) if formula is not None)
            found += [formula for formula in dict.fromkeys(inner) if formula not in found]
        return found

    def tables(self) -> list[Table]:
        """While these hold, ``are_current`` does, and native code can see that sooner."""
        tables: list[Table] = []
        for each in self._closure():
            tables += each._captures.tables if each._captures else []
            tables += each._op_tables()
        return tables

    def _op_tables(self) -> list[Table]:
        ops = list(self._ops.items())
        if not ops:
            return []
        return [
            (hook("arguments").definitions, -1, [(op, definition) for op, (definition, _) in ops]),
            (FORMULAS, -1, [(op, formula) for op, (_, formula) in ops]),
        ]

    def are_current(self) -> bool:
        return all(each._is_current() for each in self._closure())

    def check_before_derivative(self, name: str) -> None:
        if not self.are_current():
            raise RuntimeError(
                f"{name}: a formula, or something that it reads, has changed since the forward "
                "ran, so the derivative would not match. Run the forward again."
            )

    def needs_plain_numbers(self) -> bool:
        return self._function is not None and self.captures().asks_for_number_types()

    def has_ops(self) -> bool:
        return bool(self._ops)

    def _is_current(self) -> bool:
        if not _native.are_unchanged(self._op_tables()):
            return False
        if self._captures is None or _native.are_unchanged(self._captures.tables):
            return True
        fresh = Captures(self._function)
        if fresh.digest != self._captures.digest:
            return False
        self._captures = fresh  # As when a notebook's cell is run again.
        return True

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Adds the ops that are opened. The function's own changes, as to a log, are no news."""
        token = _collector.set(self)
        try:
            yield
        finally:
            _collector.reset(token)
            if self._captures is not None and not _native.are_unchanged(self._captures.tables):
                self._read_captures()
            self.on_new_tables(self.tables())

    def guard_compiled_caller(self) -> None:
        """Makes torch.compile trace the caller again after a change. It cannot see into an op."""
        dynamo = sys.modules.get("torch._dynamo.symbolic_convert")
        if dynamo is None or getattr(dynamo.tls, "current_tx", None) is None:
            return
        from torch._dynamo.source import GlobalStateSource

        def add(builder: Any, _guard: Any) -> None:
            root, parts = (
                builder.guard_manager.root,
                ["opbridge: what a formula reads is unchanged"],
            )
            root.add_lambda_guard(lambda _: self.are_current(), parts, None)

        guards = torch._guards.TracingContext.get().guards_context.dynamo_guards
        guards.add(torch._guards.Guard(GlobalStateSource(), add))


def is_collected() -> bool:
    """Whether opbridge itself is tracing."""
    return _collector.get() is not None


def note_call(op: str) -> None:
    if (collector := _collector.get()) is not None:
        collector.add_op(op)
