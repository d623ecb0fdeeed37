"""What a model held in Python when it was compiled, for the traces that are made later."""

import contextlib
import threading
from collections.abc import Iterator

import torch

from opbridge._compiler.python_state import Snapshot
from opbridge._compiler.recording import Recorder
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
