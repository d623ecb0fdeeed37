"""What a function reads from Python, apart from its arguments. A trace holds it as constants."""

import collections
import dis
import functools
import hashlib
import random
import site
import sys
import types
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from opbridge._model_watch import Table
from opbridge._native import Op

#: The most objects that one function may reach.
MOST_OBJECTS = 100_000


@functools.cache
def _is_library(package: str) -> bool:
    """Whether it is installed, so that nobody edits its code or its globals in this process."""
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    is_installed = path.startswith((*site.getsitepackages(), site.getusersitepackages()))
    is_known = package in sys.stdlib_module_names or package in ("torch", "opbridge")
    return package != "__main__" and (is_installed or is_known)


def _package(module: str | None) -> str:
    return str(module).partition(".")[0]


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


@functools.lru_cache(4096)
def _globals_read_by(code: types.CodeType) -> list[str]:
    steps = (step for each in _codes(code) for step in dis.get_instructions(each))
    return sorted({step.argval for step in steps if step.opname == "LOAD_GLOBAL"})


class _Slots:
    """An object's attributes, as a table."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def __getitem__(self, name: str) -> Any:
        return getattr(self._owner, name, None)


class _Members:
    """A set, as a table."""

    def __init__(self, items: Collection[Any]) -> None:
        self._items = items

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, item: Any) -> bool:
        return item in self._items


class TooManyObjectsError(RuntimeError):
    pass


class Captures:
    """Follows globals, closures, containers, and the attributes that any code on the way names."""

    def __init__(self, root: Any) -> None:
        owner = getattr(root, "__module__", None)
        self._own_package = _package(owner) if _package(owner) not in ("torch", "opbridge") else ""
        self._names = {"__call__", "forward", "_modules", "_parameters", "_buffers"}
        count = 0
        while count != len(self._names):  # Code that is found late may name an earlier attribute.
            count = len(self._names)
            self._search(root)
        #: The same in another process, unless the function would compute something else there.
        self.digest = hashlib.sha256(repr(self._facts).encode()).hexdigest()

    def _search(self, root: Any) -> None:
        #: While these hold, so does the digest.
        self.tables: list[Table] = []
        #: The names by which it reaches tensors or arrays, and generators of random numbers.
        self.tensors: list[str] = []
        self.generators: list[str] = []
        self._facts: list[Any] = []
        seen: dict[int, tuple[int, Any]] = {}
        pending = [("", root)]
        for path, value in pending:
            if value is None or type(value) in (bool, int, float, str):
                self._facts.append(value)
            elif id(value) in seen:
                self._facts.append([seen[id(value)][0]])
            else:
                seen[id(value)] = len(seen), value
                pending += self._parts(path, value)
            if len(pending) > MOST_OBJECTS:
                raise TooManyObjectsError(
                    f"{getattr(root, '__name__', type(root).__name__)}: it reads more than "
                    f"{MOST_OBJECTS} Python objects, too many to watch. Pass tables as tensors."
                )

    def _is_fixed(self, module: str | None) -> bool:
        return _package(module) != self._own_package and _is_library(_package(module))

    def _parts(self, path: str, value: Any) -> Iterable[tuple[str, Any]]:
        self._facts.append(type(value).__qualname__)
        if isinstance(value, Tensor) or type(value).__name__ == "ndarray":
            self.tensors.append(path)
            return ()
        if self._draws(value):
            self.generators.append(path)
            return ()
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, types.MethodType):
            return [(path, value.__func__), (path, value.__self__)]
        if isinstance(value, functools.partial):
            return [(path, each) for each in (value.func, value.args, value.keywords)]
        if isinstance(value, property | staticmethod | classmethod):
            return [(path, value.fget if isinstance(value, property) else value.__func__)]
        if isinstance(value, dict | list | tuple | collections.deque):
            items = list(value.items() if isinstance(value, dict) else enumerate(value))
            self._watch(value, len(value), items, is_mutable=not isinstance(value, tuple))
            return [(f"{path}[{key!r}]", item) for key, item in items]
        if isinstance(value, set | frozenset):
            members = sorted(value, key=repr)
            self._watch(
                _Members(value),
                len(value),
                [(each, True) for each in members],
                isinstance(value, set),
            )
            return [(path, each) for each in members]
        return self._object(path, value)

    def _draws(self, value: Any) -> bool:
        if isinstance(value, types.ModuleType):
            is_numpy = value.__name__ == "numpy" and "random" in self._names
            return is_numpy or value.__name__ in ("random", "numpy.random")
        owner = getattr(value, "__self__", value) if callable(value) else value
        return isinstance(owner, random.Random) or type(owner).__module__.startswith("numpy.random")

    def _watch(
        self, table: Any, size: int, items: list[tuple[Any, Any]], is_mutable: bool = True
    ) -> None:
        self._facts.append([repr(key) for key, _ in items])
        if is_mutable and (items or size >= 0):
            self.tables.append((table, size, items))

    def _function(self, function: types.FunctionType) -> Iterator[tuple[str, Any]]:
        codes = list(_codes(function.__code__))
        self._names.update(name for code in codes for name in code.co_names)
        is_fixed = self._is_fixed(function.__globals__.get("__name__"))
        if not is_fixed:  # As for getattr.
            self._names.update(x for code in codes for x in code.co_consts if isinstance(x, str))
        for code in codes:
            constants = [each for each in code.co_consts if not isinstance(each, types.CodeType)]
            self._facts.append(
                code.co_name if is_fixed else (code.co_code, code.co_names, constants)
            )
        for name, cell in zip(codes[0].co_freevars, function.__closure__ or (), strict=True):
            if cell != types.CellType() and (not is_fixed or callable(cell.cell_contents)):
                self._watch(cell, -1, [(name, cell.cell_contents)], is_mutable=not is_fixed)
                yield name, cell.cell_contents
        if is_fixed:
            return
        module = function.__globals__
        items = [(name, module[name]) for name in _globals_read_by(codes[0]) if name in module]
        self._watch(module, -1, items)
        yield from items
        yield "a default", (function.__defaults__, tuple((function.__kwdefaults__ or {}).values()))

    def _object(self, path: str, value: Any) -> Iterator[tuple[str, Any]]:
        is_named = isinstance(value, types.ModuleType | type)
        home = value.__name__ if isinstance(value, types.ModuleType) else None
        if is_named and self._is_fixed(home or value.__module__) and not _is_layer(value):
            self._facts.append(value.__name__)
            return
        slots = () if is_named else getattr(type(value), "__slots__", ())
        attributes = getattr(value, "__dict__", None) if not isinstance(value, Op) else None
        if (
            not is_named
            and self._is_fixed(type(value).__module__)
            and not isinstance(value, nn.Module)
        ):
            self._facts.append(
                getattr(value, "__qualname__", None) or _short_text(value, attributes)
            )
            if type(value).__module__.startswith(("torch", "opbridge")):
                return
        for table, names in (attributes, attributes or ()), (_Slots(value), slots):
            items = [(name, table[name]) for name in sorted(self._names.intersection(names))]  # type: ignore[index]
            # A new attribute may hide one of the class's.
            self._watch(
                table, len(table) if isinstance(table, dict) and not is_named else -1, items
            )
            yield from ((f"{path}.{name}", item) for name, item in items)
        if not isinstance(value, types.ModuleType):
            kinds = value.__bases__ if isinstance(value, type) else [type(value)]
            yield from ((path, kind) for kind in kinds)
        if attributes is not None and "__wrapped__" in attributes:
            yield path, attributes["__wrapped__"]


def _is_layer(value: Any) -> bool:
    """A library's module class still tells which of its instances' attributes are read."""
    return isinstance(value, type) and issubclass(value, nn.Module) and value is not nn.Module


def _short_text(value: Any, attributes: Any) -> str:
    """An object with attributes is known by those that are read."""
    return repr(value) if not attributes or callable(value) else ""
