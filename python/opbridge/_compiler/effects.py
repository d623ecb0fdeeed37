"""Calls that must run in order, whether or not anything reads their results."""

import operator
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload

_with_effects = torch.ops.higher_order.with_effects
_MARK = "opbridge_has_effect"


def has_effect(node: fx.Node) -> bool:
    return node.target is _with_effects or _MARK in node.meta


def unwrap_effects(graph: fx.Graph) -> None:
    """Turns ``with_effects(token, op, *args)`` into a plain call of ``op``, marked to be kept.

    PyTorch orders such calls by passing a token from each to the next. A compiled graph needs none,
    since it never reorders the calls that it leaves to the dispatcher.
    """
    for node in graph.find_nodes(op="call_function", target=_with_effects):
        token, op, *args = node.args
        if not isinstance(op, OpOverload) or "unbacked_bindings" in node.meta:
            continue
        with graph.inserting_before(node):
            call = graph.call_function(op, tuple(args), node.kwargs)
        is_tuple = len(op._schema.returns) > 1
        results = node.meta["val"][1:]
        call.meta = node.meta | {"val": results if is_tuple else results[0], _MARK: True}
        for user in list(node.users):
            assert user.target is operator.getitem
            position: Any = user.args[1]
            if position > 0 and is_tuple:
                user.args = (call, position - 1)
            else:
                user.replace_all_uses_with(call if position > 0 else token)
                graph.erase_node(user)
        graph.erase_node(node)
