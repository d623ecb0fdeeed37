"""What a function reads from Python, apart from its arguments. A trace holds it as constants."""

import array
import collections
import contextvars
import functools
import gc
import hashlib
import io
import os
import random
import re
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView
from typing import Any

from torch import Tensor, autograd, nn

from opbridge._formulas.code import Reading, is_known, is_library, package_of, read_code
from opbridge._formulas.tallies import Variable, can_advance
from opbridge._model_watch import ABSENT, Table
from opbridge._native import Op

#: The most objects that one function may reach.
MOST_OBJECTS = 100_000
#: Python or PyTorch reads these on the code's behalf.
_IMPLIED = "__call__ forward _modules _parameters _buffers _forward_hooks _forward_pre_hooks"
_SEQUENCES = (list, tuple, collections.deque)
_VIEWS = (types.BuiltinMethodType, types.MappingProxyType, MappingView, weakref.ref)

#: Objects, each with the expression that reaches it.
Parts = Iterable[tuple[str, Any]]


class TooManyObjectsError(RuntimeError):
    pass


class _Computed:
    """A table for state that only Python can compare. Its item is whether a value is as it was."""

    def __init__(self, read: Callable[[], object]) -> None:
        self._read, self._value = read, read()

    def __getitem__(self, key: object) -> bool:
        value = self._read()
        return value is self._value or value == self._value


class Captures:
    """Follows globals, closures, containers, and the attributes that any code on the way names."""

    def __init__(self, root: Any) -> None:
        package = package_of(getattr(root, "__module__", None))
        self._own_package = package if package not in ("torch", "opbridge") else ""
        #: The attributes that may be read, and those that are assigned.
        self.names = set(_IMPLIED.split())
        self.assigned: set[str] = set()
        #: Whether it reaches a custom ``autograd.Function``.
        self.has_own_backward = False
        #: The globals and attributes that each of the user's own functions names.
        self._mentions: set[frozenset[str]] = set()
        self._lookups: set[str] = set()
        count = 0
        while count != len(self.names):  # Code that is found late may name an earlier attribute.
            count = len(self.names)
            self._search(root)
        #: The same in another process, unless the function would compute something else there.
        self.digest = hashlib.sha256(repr(self._facts).encode()).hexdigest()

    def asks_for_gradients(self) -> bool:
        """Whether the user's code may act otherwise when autograd is recording."""
        questions = {"requires_grad", "grad_fn", "is_grad_enabled", "is_inference_mode_enabled"}
        return any(names & questions for names in self._mentions)

    def asks_for_number_types(self) -> bool:
        """Whether it may tell a symbol from the number that this stands for."""
        kinds = {"int", "float", "Number", "Real", "Integral"}
        return any(names & {"isinstance", "type"} and names & kinds for names in self._mentions)

    def optional_names(self) -> set[str]:
        """Those that the code may look for with ``getattr`` or ``hasattr``."""
        return {name for name in self._lookups if name.isidentifier()}

    def _search(self, root: Any) -> None:
        #: While these hold, so does the digest.
        self.tables: list[Table] = []
        #: The names by which it reaches tensors or arrays, and state that no trace can follow.
        self.tensors: list[str] = []
        self.volatile: list[str] = []
        #: The numbers and lists that the function could change.
        self.variables: list[Variable] = []
        #: The functions that ``functools`` has given a cache.
        self.caches: list[Any] = []
        self._facts: list[Any] = []
        seen: dict[int, tuple[int, Any]] = {}
        pending = [("", root)]
        for path, value in pending:
            if value is None or type(value) in (bool, int, float, str):
                self._facts.append(value)
                self.names.update([value] if type(value) is str else ())  # As for getattr.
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
        return package_of(module) != self._own_package and is_library(package_of(module))

    def _parts(self, path: str, value: Any) -> Parts:
        self._facts.append(type(value).__qualname__)
        if isinstance(value, Tensor) or type(value).__name__ == "ndarray":
            self.tensors.append(path)
        elif self._is_volatile(value):
            self.volatile.append(path)
        elif isinstance(value, types.FunctionType):
            return self._function(value)
        elif isinstance(value, types.MethodType):
            return [(path, value.__func__), (path, value.__self__)]
        elif isinstance(value, _VIEWS):
            return [(path, each) for each in _seen_through(value)]
        elif isinstance(value, functools.partial):
            return [(path, each) for each in (value.func, value.args, value.keywords)]
        elif isinstance(value, property | staticmethod | classmethod):
            return [(path, value.fget if isinstance(value, property) else value.__func__)]
        elif isinstance(value, (dict, *_SEQUENCES)):
            return self._container(path, value)
        elif isinstance(value, set | frozenset | bytearray | array.array):
            self._watch_result(
                lambda: (
                    sorted(map(repr, value)) if isinstance(value, set | frozenset) else bytes(value)
                )
            )
        else:
            return self._object(path, value)
        return ()

    def _is_volatile(self, value: Any) -> bool:
        """An iterator, a generator of random numbers, or state that each thread has its own of."""
        if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            return True
        if isinstance(value, types.ModuleType):
            is_numpy = value.__name__ == "numpy" and any(
                "random" in names for names in self._mentions
            )
            return is_numpy or value.__name__ in ("random", "numpy.random")
        owner = (
            value.__self__
            if isinstance(value, types.MethodType | types.BuiltinMethodType)
            else value
        )
        is_numpy = str(type(owner).__module__).startswith("numpy.random")
        return is_numpy or isinstance(
            owner, random.Random | threading.local | contextvars.ContextVar
        )

    def _watch(
        self, table: Any, size: int, items: list[tuple[Any, Any]], is_mutable: bool = True
    ) -> None:
        self._facts.append([repr(key) for key, _ in items])
        if is_mutable and (items or size >= 0):
            self.tables.append((table, size, items))

    def _note_variable(self, name: str, owner: Any, key: Any, value: Any) -> None:
        if can_advance(value):
            self.variables.append(Variable(name, owner, key, value))

    def _watch_result(self, read: Callable[[], object], is_fact: bool = True) -> None:
        self._facts.append(read() if is_fact else None)
        self.tables.append((_Computed(read), -1, [(None, True)]))

    def _container(self, path: str, value: Any) -> Parts:
        items = list(value.items() if isinstance(value, dict) else enumerate(value))
        self._watch(value, len(value), items, is_mutable=not isinstance(value, tuple))
        if isinstance(value, collections.OrderedDict) and len(value) > 1:
            self._watch_result(lambda: list(value), is_fact=False)
        parts = [(f"{path}[{key!r}]", item) for key, item in items]
        for (key, item), (name, _) in zip(items, parts, strict=True):
            if isinstance(value, dict | list):
                self._note_variable(name, value, key, item)
        return parts

    def _function(self, function: types.FunctionType) -> Iterator[tuple[str, Any]]:
        code, module = read_code(function.__code__), function.__globals__
        is_fixed = self._is_fixed(module.get("__name__"))
        self.names |= code.names
        self.assigned |= code.assigned_attributes
        self._facts.append(function.__code__.co_name if is_fixed else code.text)
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            if cell != types.CellType() and (not is_fixed or callable(cell.cell_contents)):
                self._watch(cell, -1, [(name, cell.cell_contents)], is_mutable=not is_fixed)
                self._note_variable(name, cell, "cell_contents", cell.cell_contents)
                yield name, cell.cell_contents
        # The registry is that of functools.singledispatch.
        for name in sorted(({"registry"} if is_fixed else self.names) & vars(function).keys()):
            yield from self._attribute(function.__name__, vars(function), name)
        if is_fixed:
            yield from self._settings(module, code.globals)
        else:
            yield from self._users_function(function, code)

    def _users_function(self, function: types.FunctionType, code: Reading) -> Parts:
        self.names |= code.strings
        self._mentions.add(code.names)
        self._lookups |= code.strings if code.names & {"getattr", "hasattr"} else set()
        # IPython's %autoreload gives a function new code.
        parts = "__code__", "__defaults__", "__kwdefaults__"
        self._watch(function, -1, [(name, getattr(function, name)) for name in parts])
        if code.names & {"environ", "getenv"}:
            self._watch_result(
                lambda: [
                    os.environ.get(name) for name in sorted(code.strings) if name.isidentifier()
                ]
            )
        yield from self._globals(function.__globals__, code)
        imports = code.imports | (
            code.strings if code.names & {"modules", "import_module"} else set()
        )
        yield from ((name, sys.modules.get(name)) for name in sorted(imports))
        yield "a default", (function.__defaults__, function.__kwdefaults__)

    def _globals(self, module: dict[str, Any], code: Reading) -> Parts:
        if code.globals & {"eval", "exec"}:
            self.names.update(*(re.findall(r"\w+", text) for text in code.strings))
        names = code.globals | (self.names if code.globals & {"globals", "eval", "exec"} else set())
        items = [(name, module[name]) for name in sorted(names & module.keys())]
        builtins = [(name, ABSENT) for name in sorted(code.globals - module.keys())]
        self._watch(module, -1, items + builtins)
        for name, item in items:
            self._note_variable(name, module, name, item)
        return items

    def _attribute(self, path: str, attributes: dict[str, Any], name: str) -> Parts:
        self._watch(attributes, -1, [(name, attributes[name])])
        self._note_variable(f"{path}.{name}", attributes, name, attributes[name])
        return [(f"{path}.{name}", attributes[name])]

    def _settings(self, module: dict[str, Any], names: frozenset[str]) -> Parts:
        """An installed package's numbers, and the functions and submodules that lead to more."""
        package = package_of(module.get("__name__"))
        if is_known(package):
            return ()
        items = [(name, module[name]) for name in sorted(names & module.keys())]
        items = [(name, x) for name, x in items if _is_setting(x, package)]
        self._watch(module, -1, items)
        return items

    def _object(self, path: str, value: Any) -> Iterator[tuple[str, Any]]:
        is_module, is_class = isinstance(value, types.ModuleType), isinstance(value, type)
        home = value.__name__ if is_module else (value if is_class else type(value)).__module__
        attributes = getattr(value, "__dict__", None) or {}
        if isinstance(value, functools._lru_cache_wrapper):
            self.caches.append(value)
        if is_class and issubclass(value, autograd.Function):
            self.has_own_backward = True
            self.names |= {"backward", "setup_context"}
        if self._is_fixed(home) and not _is_layer(value):
            is_plain = not attributes or callable(value)
            self._facts.append(value.__name__ if is_module else repr(value) if is_plain else "")
            if is_module:
                yield from self._settings(attributes, frozenset().union(*self._mentions))
            if is_module or is_class or package_of(home) == "torch" or isinstance(value, Op):
                return
        # A library's mapping, such as a ConfigParser, is read by code that is not followed.
        is_table = isinstance(value, Mapping) and value is not os.environ
        names = attributes.keys() if is_table else {*self.names, "__wrapped__"} & attributes.keys()
        items = [(name, attributes[name]) for name in sorted(names)]
        if not (is_module or is_class or self._is_fixed(home)):
            self._watch(value, -1, [("__class__", type(value))])
        if hasattr(value, "__dict__"):  # A new attribute may hide one of the class's.
            self._watch(vars(value), -1 if is_module or is_class else len(attributes), items)
        for name in sorted(self.names.intersection(getattr(type(value), "__slots__", ()))):
            self._watch_result(functools.partial(getattr, value, name, None), is_fact=False)
            items = [*items, (name, getattr(value, name, None))]
        for name, item in items:
            owner = attributes if name in attributes and not is_class else value
            self._note_variable(f"{path}.{name}", owner, name, item)
            yield f"{path}.{name}", item
        if not is_module:
            yield from ((path, kind) for kind in (value.__bases__ if is_class else [type(value)]))


def _seen_through(view: Any) -> list[Any]:
    if isinstance(view, weakref.ref):
        return [view()]
    if isinstance(view, types.BuiltinMethodType):
        return [view.__name__, view.__self__]
    return gc.get_referents(view)


def _is_setting(value: Any, package: str) -> bool:
    if isinstance(value, types.ModuleType):
        return package_of(value.__name__) == package and value.__name__ != "numpy.random"
    return type(value) in (bool, int, float, str, types.FunctionType, types.SimpleNamespace)


def _is_layer(value: Any) -> bool:
    """A library's module class still tells which of its instances' attributes are read."""
    is_class = isinstance(value, type) and issubclass(value, nn.Module) and value is not nn.Module
    return is_class or isinstance(value, nn.Module)
