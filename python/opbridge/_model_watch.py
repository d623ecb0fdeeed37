"""Notices the changes to a model that its graph cannot follow."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

#: A dict or a list, its size or -1 for any, and the very objects that it must hold at some keys.
#: ``binding/watched.h`` says what else it may be.
Table = tuple[Any, int, list[tuple[Any, Any]]]
#: The object for a key that a dict must not have.
ABSENT: Any = NotImplemented


@dataclasses.dataclass
class ModelWatch:
    """``_compiler/watching.py`` fills it in."""

    #: Each with what a change to it means.
    fixed: list[tuple[Table, str]] = dataclasses.field(default_factory=list)
    #: The attributes of the modules that were in training mode, if that mattered.
    training: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    #: The attributes of the modules that ran their class's ``forward``.
    unpatched: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    #: For each tied weight, the dicts that must go on holding one tensor, with its key in each.
    ties: list[list[tuple[dict[str, Any], str]]] = dataclasses.field(default_factory=list)
    #: The tensors that the model read into Python, each with a copy from that time.
    values: list[tuple[Tensor, Tensor]] = dataclasses.field(default_factory=list)
    #: A ``Redefinitions``, if the graph holds the formula of any op.
    formulas: Any = None

    def tables(self) -> list[Table]:
        """While these hold, ``check`` would pass again, and native code can see that sooner."""
        never: Table = ({}, 1, [])
        return [
            *(table for table, _ in self.fixed),
            *((attributes, -1, [("training", True)]) for attributes in self.training),
            *((attributes, len(attributes), []) for attributes in self.unpatched),
            *((table, -1, [(key, table[key])]) for tie in self.ties for table, key in tie),
            *(self.formulas.tables() if self.formulas else []),
            *([never] if self.values else []),
        ]

    def check(self, graph: str) -> None:
        for attributes in self.training:
            if not attributes["training"]:
                raise training_error(graph)
        if change := self._find_change():
            raise RuntimeError(
                f"{graph}: the model has changed since it was compiled: {change}. Compile it "
                "again, or pass freeze=True for a graph that is independent of it."
            )

    def _find_change(self) -> str | None:
        for (table, size, items), change in self.fixed:
            if size not in (-1, len(table)):
                return change
            for key, value in items:
                if (isinstance(table, dict) and key not in table) or table[key] is not value:
                    return f"{change}, at {key!r}"
        if any("forward" in attributes for attributes in self.unpatched):
            return "a module's forward was replaced"
        for (first, name), *others in self.ties:
            if any(key not in table or table[key] is not first.get(name) for table, key in others):
                return f"{name!r} is no longer tied"
        for tensor, copy in self.values:
            if not torch.equal(tensor, copy):
                return "a tensor has other values than Python read from it"
        return None


def follow_formulas(net: Any) -> None:
    if net._watched.formulas is not None:
        net._watched.formulas.follow(net)


# Dynamo then runs it while it traces, as torch.compiler.assume_constant_result would have it do.
follow_formulas._dynamo_marked_constant = True  # type: ignore[attr-defined]


def training_error(graph: str) -> RuntimeError:
    return RuntimeError(
        f"{graph}: it was compiled in training mode, and eval() cannot take dropout or batch "
        "statistics out of a graph. Call eval() on the model, and compile it again."
    )
