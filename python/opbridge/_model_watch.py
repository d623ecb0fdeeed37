"""Notices the changes to a model that its graph cannot follow."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

#: One of a module's dictionaries, its size or -1 for any, and the very objects that it must hold.
Table = tuple[dict[str, Any], int, list[tuple[str, Any]]]


def watch_model(
    model: nn.Module,
    modules: Iterable[dict[str, Any]],
    captured: Sequence[Tensor] | None,
    trains: bool,
) -> list[Table]:
    """``modules`` has the attributes of each that was traced.

    ``captured`` lists the tensors that the graph holds itself, or is None if it is frozen. It finds
    the model's own parameters and buffers anew in each call.
    """
    own = {id(vars(module)) for module in model.modules()}
    held = set(map(id, captured or ()))
    tables: list[Table] = []
    for attributes in modules:
        if trains and attributes["training"]:
            tables.append((attributes, -1, [("training", True)]))
        if captured is None:
            continue
        children = attributes["_modules"]
        tables.append((children, len(children), list(children.items())))
        weights = (
            [] if id(attributes) in own else [attributes["_parameters"], attributes["_buffers"]]
        )
        for table in (attributes, *weights):
            tables.append((table, -1, [item for item in table.items() if id(item[1]) in held]))
    return [table for table in tables if table[2]]


def check_unchanged(graph: str, tables: Sequence[Table]) -> None:
    for table, size, items in tables:
        for key, value in items:
            if key in table and table[key] is value and size in (-1, len(table)):
                continue
            if key == "training":
                raise training_error(graph)
            raise RuntimeError(
                f"{graph}: the model has changed at or beside {key!r} since it was compiled. "
                "Compile it again, or pass freeze=True for a graph that is independent of it."
            )


def training_error(graph: str) -> RuntimeError:
    return RuntimeError(
        f"{graph}: it was compiled in training mode, and eval() cannot take dropout or batch "
        "statistics out of a graph. Call eval() on the model, and compile it again."
    )
