"""Takes a trace's tensors, which have no values, back out of the caches that a function filled."""

import contextlib
import gc
import types
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree

from opbridge._compiler.python_state import MOST_DEPTH, Snapshot
from opbridge._formulas.captures import Captures


@contextlib.contextmanager
def leaving_no_tensors(captures: Captures) -> Iterator[None]:
    snapshot, cells = Snapshot(tensors_only=True), []
    for table, _, _ in captures.tables:
        if isinstance(table, dict | list):
            snapshot.save(table, depth=MOST_DEPTH)  # What is inside has a table of its own.
        elif isinstance(table, types.CellType):
            cells.append((table, table.cell_contents))
    try:
        yield
    finally:
        snapshot.restore()
        for cell, old in cells:
            if _holds_traced(cell.cell_contents):
                cell.cell_contents = old
        for cache in captures.caches:
            if _holds_traced(gc.get_referents(cache)):
                cache.cache_clear()


def _holds_traced(value: Any) -> bool:
    return any(isinstance(x, Tensor) and type(x) is not Tensor for x in pytree.tree_leaves(value))
