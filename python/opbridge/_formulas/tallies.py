"""A formula may count or log its traces. It may not read such a count, which calls do not advance.

    calls += 1; return x * 2        a tally
    calls += 1; return x * calls    refused

To tell them apart, the function runs once more, with a stand-in that can only be added to.
"""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

_NUMBERS = (bool, int, float, str)


@dataclasses.dataclass(frozen=True)
class Variable:
    """An item of a dict or list, or an attribute of something else, as it was found."""

    name: str
    owner: Any
    key: Any
    value: Any
    length: int = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "length", len(self.value) if _is_log(self.value) else 0)

    def read(self) -> Any:
        if isinstance(self.owner, dict):
            return self.owner.get(self.key)
        if isinstance(self.owner, list):
            return self.owner[self.key] if self.key < len(self.owner) else None
        return getattr(self.owner, self.key, None)

    def write(self, value: Any) -> None:
        if isinstance(self.owner, dict | list):
            self.owner[self.key] = value
        else:
            setattr(self.owner, self.key, value)

    def has_advanced(self) -> bool:
        """Filling a cache, or a variable that was None, is no advance."""
        now = self.read()
        if _is_log(self.value):
            return _is_log(now) and len(now) != self.length
        return type(now) in _NUMBERS and now is not self.value and now != self.value


def can_advance(value: Any) -> bool:
    return type(value) in _NUMBERS or _is_log(value)


def _is_log(value: Any) -> bool:
    return hasattr(type(value), "extend") and isinstance(value, Sequence)


class _Tally:
    def __init__(self) -> None:
        self.was_read = False

    def _add(self, _: object) -> "_Tally":
        return self

    def _read(self, *_: object) -> NoReturn:
        self.was_read = True
        raise TypeError

    __add__ = __radd__ = __sub__ = append = extend = _add
    __bool__ = __eq__ = __ne__ = __hash__ = _read


@contextlib.contextmanager
def _preserved(variables: Sequence[Variable]) -> Iterator[None]:
    before = [(each, each.read()) for each in variables]
    for each, value in before:
        each.write(copy.copy(value))
    try:
        yield
    finally:
        for each, value in before:
            each.write(value)


def _is_read(variable: Variable, run: Callable[[], object]) -> bool:
    variable.write(tally := _Tally())
    try:
        run()
    except Exception:
        return True
    return tally.was_read


def changed_and_read(
    before: Sequence[Variable], after: Sequence[Variable], run: Callable[[], object]
) -> str | None:
    """Takes the variables from before and after one ``run``, and leaves them as they are."""
    known = {(id(each.owner), each.key) for each in before}
    new = [each for each in after if (id(each.owner), each.key) not in known]
    new = [each for each in new if not any(each.owner is old.value for old in before)]  # In a log.
    advanced = [each for each in before if each.has_advanced()]
    changed = advanced + new
    if new:  # As by `counts["n"] = counts.get("n", 0) + 1`.
        with _preserved(changed):
            run()
            advanced += [each for each in new if each.has_advanced()]
    for each in advanced:
        with _preserved(changed):
            if _is_read(each, run):
                return each.name
    return None
