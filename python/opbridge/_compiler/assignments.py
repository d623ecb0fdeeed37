"""Makes a write of each assignment to a buffer. Export would drop those of submodules.

self.total = self.total + x                is traced as   self.total.copy_(self.total + x)
self.keys = torch.cat([self.keys, key])    cannot be, and so counts as state in Python
"""

import collections
import contextlib
from collections.abc import Hashable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.utils import _pytree as pytree

from opbridge._layouts import shares_memory


def _can_hold(old: Tensor | None, new: Tensor | None) -> bool:
    if old is None or new is None or (old.dtype, old.device) != (new.dtype, new.device):
        return False
    return statically_known_true(sym_eq(old.shape, new.shape))


class Assignments:
    """Made before a traced call, when the model's tables hold export's stand-ins."""

    def __init__(self, model: nn.Module) -> None:
        self._tables = [(each._buffers, dict(each._buffers)) for each in model.modules()]
        #: For any module, by the id of its table of buffers: that table, and each name assigned.
        self._assigned: dict[int, tuple[Any, list[str]]] = {}

    def changes(self) -> dict[int, Hashable]:
        """As ``Noticed.changes``, for those that are no writes. A cache's are made only once."""
        return {key: tuple(names) for key, (_, names) in self._assigned.items() if names}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """In place of export's own hook."""
        hooks = nn.modules.module._global_buffer_registration_hooks
        theirs = {
            key: hook
            for key, hook in hooks.items()
            if getattr(hook, "__name__", "") == "_map_assigned_buffer_to_proxy"
        }
        hooks.update(dict.fromkeys(theirs, lambda *_: None))
        try:
            with nn.modules.module.register_module_buffer_registration_hook(self._note):
                yield
        finally:
            hooks.update(theirs)

    def _note(self, module: nn.Module, name: str, _: object) -> None:
        if name in (table := module._buffers):  # Not for a module that is being made.
            self._assigned.setdefault(id(table), (table, []))[1].append(name)

    def settle(self, result: Any) -> Any:
        """Puts the stand-ins back. Gives the result, whose tensors keep their values."""
        writes = self._take_writes()
        olds = [old for old, _ in writes]

        def apart(x: Tensor) -> Tensor:
            return x.clone() if any(shares_memory(x, old) for old in olds) else x

        leaves = pytree.tree_leaves(result)
        if any(isinstance(x, Tensor) and shares_memory(x, old) for x in leaves for old in olds):
            result = pytree.tree_map_only(Tensor, apart, result)
        for old, new in [(old, apart(new)) for old, new in writes]:
            old.copy_(new)
        return result

    def _take_writes(self) -> list[tuple[Any, Any]]:
        # An assignment would untie a buffer that has several names.
        names = collections.Counter(id(x) for _, before in self._tables for x in before.values())
        writes = []
        for table, before in self._tables:
            assigned = self._assigned.setdefault(id(table), (table, []))[1]
            for name, new in table.items():
                old = before.get(name)
                if old is not new and _can_hold(old, new) and names[id(old)] == 1:
                    writes.append((old, new))
                elif old is not new:
                    assigned.append(name)  # It may have gone straight into the table.
                    continue
                assigned[:] = [each for each in assigned if each != name]
            table.update(before)
            for name in table.keys() - before.keys():
                del table[name]
        return writes
