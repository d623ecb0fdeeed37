"""Splits a traced forward and backward, so that the backward reads what is dear to compute again.

h = tanh(x @ w);  s = 1 - h * h;  y = s @ v       the forward gives y, and keeps h
grad_v = s.t() @ seed                             the backward gets s from h
"""

from collections.abc import Collection, Iterable

import torch
from torch import fx

from opbridge._compiler.aliasing import storages_of
from opbridge._compiler.roles import Role, Roles

aten = torch.ops.aten
#: Each takes less time than reading its result from memory would.
_CHEAP_NAMES = """
    _to_copy abs add arange clamp clone eq full full_like ge gt le lt mul ne neg new_ones new_zeros
    ones ones_like relu rsub scalar_tensor sub where zeros zeros_like
"""
_CHEAP = frozenset(getattr(aten, name) for name in _CHEAP_NAMES.split())


def _operands(node: fx.Node, roles: Roles) -> list[fx.Node]:
    """The steps whose results it reads, through any view."""
    roots = map(roles.root, node.all_input_nodes)
    return [root for root in roots if roles[root] is Role.NATIVE]


def steps_for(
    ends: Iterable[fx.Node], roles: Roles, given: Collection[fx.Node] = ()
) -> set[fx.Node]:
    """Those that compute ``ends`` from ``given`` and the placeholders."""
    pending = [root for root in map(roles.root, ends) if roles[root] is Role.NATIVE]
    found: set[fx.Node] = set()
    while pending:
        if (node := pending.pop()) not in found and node not in given:
            found.add(node)
            pending += _operands(node, roles)
    return found


def values_to_keep(
    forward: Collection[fx.Node], grads: Collection[fx.Node], roles: Roles
) -> set[fx.Node]:
    backward = steps_for(grads, roles, forward)
    read = {*map(roles.root, grads), *(x for node in backward for x in _operands(node, roles))}
    kept: set[fx.Node] = set()
    at_hand: set[fx.Node] = set()
    for node in filter(forward.__contains__, roles):
        is_cheap = getattr(node.target, "overloadpacket", None) in _CHEAP
        # A weight may have been stepped by then, and eager's backward would not see that.
        sources = (roles.root(x) for x in node.all_input_nodes)
        reads_input = any(x.op == "placeholder" and storages_of(x) for x in sources)
        if is_cheap and not reads_input and at_hand.issuperset(_operands(node, roles)):
            at_hand.add(node)
        elif node in read:
            kept.add(node)
            at_hand.add(node)
    return kept
