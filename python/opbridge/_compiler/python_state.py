"""What modules hold in Python: their attributes, and the containers and helpers among those."""

import collections
import contextlib
import pickle
import random
import sys
import types
from collections.abc import Collection, Hashable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.utils import _pytree as pytree

#: How many steps from a module's attributes the search goes, and the most items of one table
#: that it goes on into.
MOST_DEPTH, MOST_ITEMS = 4, 1000

Entries = list[tuple[Any, Any]]
_SEQUENCES = (list, collections.deque)


def table_of(value: Any) -> Any:
    """The dict or sequence with its parts. None for a leaf, and for a library's own objects."""
    kind = type(value)
    if issubclass(kind, (dict, tuple, *_SEQUENCES)):
        return value
    package = str(kind.__module__).partition(".")[0]
    is_foreign = package in sys.stdlib_module_names or package in ("torch", "opbridge")
    if issubclass(kind, Tensor | nn.Module | type) or not kind.__dictoffset__:
        return None
    return None if is_foreign and kind is not types.SimpleNamespace else vars(value)


def entries(table: Any) -> Entries:
    return list(table.items() if isinstance(table, dict) else enumerate(table))


def parts(table: Any, depth: int) -> Iterator[tuple[Any, Any, Any]]:
    """Each key and value, with the table to search next, or None."""
    goes_on = depth < MOST_DEPTH and len(table) <= MOST_ITEMS
    for key, value in entries(table):
        yield key, value, table_of(value) if goes_on else None


def outer_variables(function: Any) -> dict[str, Any]:
    """The globals and the closure's variables that a function's own code names."""
    if not hasattr(function, "__code__"):
        return {}
    code, module = function.__code__, function.__globals__
    found = {name: module[name] for name in code.co_names if name in module}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It has no value yet.
            found[name] = cell.cell_contents
    return found


class Snapshot:
    """With ``tensors_only``, a table counts as changed only once it has been given a tensor."""

    def __init__(self, tensors_only: bool = False) -> None:
        self._tensors_only = tensors_only
        self._saved: dict[int, tuple[Any, Entries]] = {}
        #: NumPy's, each with a copy.
        self.arrays: list[tuple[Any, Any]] = []

    def save(self, table: Any, skipped: Collection[str] = (), depth: int = 0) -> None:
        if id(table) in self._saved:
            return
        self._saved[id(table)] = table, entries(table)
        for key, value, inner in parts(table, depth):
            if type(value) is getattr(sys.modules.get("numpy"), "ndarray", None):
                self.arrays.append((value, value.copy()))
            if inner is not None and key not in skipped:
                self.save(inner, (), depth + 1)

    def restore(self) -> dict[int, Hashable]:
        """Returns an outline of each table that had changed, by its id."""
        changed = [(table, old) for table, old in self._saved.values() if not _holds(table, old)]
        changed = [pair for pair in changed if not self._tensors_only or gains_tensor(*pair)]
        outlines = {id(table): _outline(table, old) for table, old in changed}
        for table, old in changed:
            # In this order, no attribute is ever missing for another thread.
            if isinstance(table, dict):
                table.update(old)
                for key in table.keys() - dict(old).keys():
                    del table[key]
            else:
                table.clear()
                table.extend(value for _, value in old)
        for array, old in self.arrays:
            if (now := array.tobytes()) != old.tobytes():
                outlines[id(array)], array[...] = now, old
        return outlines


def random_state() -> Hashable:
    """Of Python's generator, and of NumPy's."""
    numpy = sys.modules.get("numpy.random")
    return random.getstate(), numpy and pickle.dumps(numpy.get_state())


def _holds(table: Any, old: Entries) -> bool:
    pairs = zip(entries(table), old, strict=False)
    return len(table) == len(old) and all(now[1] is then[1] for now, then in pairs)


def _outline(table: Any, old: Entries) -> Hashable:
    """What Python could branch on in the new values: numbers, lengths and types."""

    def sketch(value: Any) -> Hashable:
        if type(value) in (bool, int, float, str):
            return repr(value)
        length = len(value) if isinstance(value, (dict, tuple, *_SEQUENCES)) else None
        return type(value).__name__, length

    # Without the keys, since each new hook gets a number of its own.
    return len(table), tuple(sketch(x) for _, x in _fresh(table, old))


def gains_tensor(table: Any, old: Entries) -> bool:
    return any(isinstance(x, Tensor) for x in pytree.tree_leaves(_fresh(table, old)))


def _fresh(table: Any, old: Entries) -> Entries:
    known = dict(old)
    return [(key, x) for key, x in entries(table) if key not in known or known[key] is not x]
