"""What a model held in Python when it was compiled, for the traces that are made later."""

import contextlib
import threading
from collections.abc import Iterator

import torch
from torch import nn

from opbridge import _native
from opbridge._compiler.python_state import Snapshot
from opbridge._compiler.recording import Recorder
from opbridge._formulas.captures import Captures, TooManyObjectsError
from opbridge._formulas.dependencies import Dependencies
from opbridge._model_watch import Table
from opbridge._modes import autocast_as, autocast_dtypes


class ModelState:
    """The attributes of a model's modules, and the modes that it was compiled in."""

    def __init__(self, recorder: Recorder) -> None:
        self.attributes = [(each, dict(each)) for each in recorder.modules.values()]
        self._autocast, self._dtype = autocast_dtypes(), torch.get_default_dtype()
        self._name, self.lock = recorder.name, threading.RLock()

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Afterwards the modules are as they were before, whatever was assigned meanwhile."""
        if torch.get_default_dtype() != self._dtype:
            raise RuntimeError(
                f"{self._name}: it must be traced again, and PyTorch's default dtype is no longer "
                f"{self._dtype}. Set that again, or compile the model again."
            )
        with self.lock, autocast_as(self._autocast):
            snapshot = Snapshot()
            for attributes, _ in self.attributes:
                snapshot.save(attributes)
            try:
                for attributes, old in self.attributes:
                    attributes.update(old)
                    for name in attributes.keys() - old.keys():
                        del attributes[name]
                yield
            finally:
                snapshot.restore()


class ModelSettings:
    """A graph keeps the settings that it was compiled with, but must not train with stale ones."""

    def __init__(self, model: nn.Module, state: ModelState) -> None:
        self._model, self._state = model, state
        #: Those of the ops whose formulas the graph holds, if there are any.
        self.formulas: Dependencies | None = None
        self._tables: list[Table] = []
        self._numbers: list[Table] = []
        self._is_changed, self._refusal, self.asks_for_gradients = False, "", False
        try:
            captures = self._read()
        except TooManyObjectsError as error:
            self._refusal = str(error).partition(": ")[2]
            return
        self._digest, self.asks_for_gradients = captures.digest, captures.asks_for_gradients()
        # What the model itself assigns may differ, such as a cached length.
        names = captures.names - captures.assigned
        for attributes, old in state.attributes:
            items = [
                (name, old[name])
                for name in names & old.keys()
                if type(old[name]) in (bool, int, float, str)
                # Each call checks a training mode that matters.
                if not (name == "training" and old[name])
            ]
            self._numbers += [(attributes, -1, items)] if items else []

    def _read(self) -> Captures:
        captures = Captures(self._model)
        own = {
            id(table)
            for each, _ in self._state.attributes
            for table in (each, each["_parameters"], each["_buffers"])
        }
        self._tables = [table for table in captures.tables if id(table[0]) not in own]
        return captures

    def refuse(self, reason: str) -> None:
        self._refusal = reason

    def objection(self) -> str:
        """Why a derivative would not be that of the model as it is now, or nothing."""
        if self._refusal:
            return self._refusal
        if self.formulas is not None and not self.formulas.are_current():
            return "a formula in its graph has been redefined. Run it again, or compile it again."
        if not _native.are_unchanged(self._tables):
            with self._state.restored():
                self._is_changed = self._read().digest != self._digest
        change = "a global or an object that the model reads" if self._is_changed else ""
        for attributes, _, items in () if _native.are_unchanged(self._numbers) else self._numbers:
            for name, old in items:
                if type(attributes.get(name)) is not type(old) or attributes[name] != old:
                    change = f"the attribute {name!r}"
        return change and (
            f"{change} has changed since it was compiled, and its graph has the old value. Keep "
            "what changes in a buffer, or compile the model again."
        )
