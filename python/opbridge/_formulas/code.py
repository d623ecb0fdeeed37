"""What a function's own code names, and whose code it is."""

import dataclasses
import dis
import functools
import site
import sys
import types
from collections.abc import Iterator


def package_of(module: str | None) -> str:
    return str(module).partition(".")[0]


def is_known(package: str) -> bool:
    return package in sys.stdlib_module_names or package in ("torch", "opbridge")


@functools.cache
def is_library(package: str) -> bool:
    """Whether it is installed, so that nobody edits its code in this process."""
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    is_installed = path.startswith((*site.getsitepackages(), site.getusersitepackages()))
    return package != "__main__" and (is_installed or is_known(package))


@dataclasses.dataclass(frozen=True)
class Reading:
    """Of one function, with the functions and comprehensions inside it."""

    #: The same for code that does the same.
    text: str
    #: Of globals and of attributes.
    names: frozenset[str]
    strings: frozenset[str]
    globals: frozenset[str]
    imports: frozenset[str]
    assigned_attributes: frozenset[str]


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


@functools.lru_cache(4096)
def read_code(outer: types.CodeType) -> Reading:
    codes = list(_codes(outer))
    steps = [step for code in codes for step in dis.get_instructions(code)]
    constants = [x for code in codes for x in code.co_consts if not isinstance(x, types.CodeType)]

    def operands(instruction: str) -> frozenset[str]:
        return frozenset(step.argval for step in steps if step.opname == instruction)

    return Reading(
        text=repr([[(code.co_code, code.co_names) for code in codes], constants]),
        names=frozenset(name for code in codes for name in code.co_names),
        strings=frozenset(x for x in constants if isinstance(x, str)),
        globals=operands("LOAD_GLOBAL"),
        imports=operands("IMPORT_NAME"),
        assigned_attributes=operands("STORE_ATTR"),
    )
