"""The writes to inputs that AOTAutograd leaves at the end of a graph, as calls of ``copy_``."""

from typing import Any

import torch
from torch import fx

from opbridge._compiler.aliasing import storages_of
from opbridge._compiler.roles import Role, Roles

aten = torch.ops.aten


def find_writes(graph: fx.Graph, roles: Roles) -> dict[fx.Node, fx.Node]:
    """For each such call that a compiled graph could make in place, the input that it writes."""
    calls = dict.fromkeys(graph.find_nodes(op="call_function", target=aten.copy_.default))
    if not calls:
        return {}
    owners: dict[int, set[fx.Node]] = {}
    for node in graph.nodes:
        if node not in calls:
            for storage in storages_of(node):
                owners.setdefault(storage, set()).add(roles.root(node))
    writes = {}
    for call in calls:
        target: Any = call.args[0]
        value: Any = call.args[1]
        if target.op != "placeholder" or not all(map(roles.is_expressible, (target, value))):
            continue
        # What PyTorch makes of the input's memory might be read after the write.
        is_hidden = any(
            owner is not target and owner.op != "placeholder"
            for owner in owners[storages_of(target).pop()]
        )
        if not (is_hidden or call.users) and roles[roles.root(value)] is Role.NATIVE:
            writes[call] = target
    return writes
