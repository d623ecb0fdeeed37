"""Lets ``torch.export`` record a model that calls ``torch.autograd.grad`` or ``torch.func.grad``.

Export works above autograd, and loses track of the tensors that a backward unpacks. So the model is
first traced below autograd, on export's own fake tensors, and export then records that graph.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch._C import DispatchKey, DispatchKeySet
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, make_fx
from torch.overrides import _get_current_function_mode_stack, _pop_mode, _push_mode
from torch.utils import _pytree as pytree

from opbridge._compiler.faithful import Noticed
from opbridge._compiler.sizes import SYMBOLIC
from opbridge._modes import without_autocast


def paths_requiring_grad(arguments: Any) -> set[str]:
    leaves = pytree.tree_leaves_with_path(arguments)
    return {pytree.keystr(path) for path, x in leaves if isinstance(x, Tensor) and x.requires_grad}


@contextlib.contextmanager
def _hidden_from_export() -> Iterator[None]:
    modes = [_pop_mode() for _ in _get_current_function_mode_stack()]
    try:
        with (
            disable_proxy_modes_tracing(),
            torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(DispatchKey.PreDispatch)),
        ):
            yield
    finally:
        for mode in reversed(modes):
            _push_mode(mode)


def call_as_one_graph(
    call: Callable[[Any], Any], arguments: Any, tracked: Collection[str], noticed: Noticed
) -> Any:
    """``tracked`` has the paths of the arguments that require grad."""
    paths, spec = pytree.tree_flatten_with_path(arguments)
    varying = {at: x for at, (_, x) in enumerate(paths) if isinstance(x, (Tensor, *SYMBOLIC))}
    returned: list[Any] = []

    def flat(*values: Any) -> list[Any]:
        given = dict(zip(varying, values, strict=True))
        leaves = [given.get(at, x) for at, (_, x) in enumerate(paths)]
        for at, (path, x) in enumerate(paths):
            if isinstance(x, Tensor):
                leaves[at] = leaves[at].detach().requires_grad_(pytree.keystr(path) in tracked)
        returned[:] = pytree.tree_flatten(call(spec.unflatten(leaves)))
        return list(returned[0])

    with (
        _hidden_from_export(),
        torch.enable_grad(),
        torch.autograd.set_multithreading_enabled(False),
    ):
        module = make_fx(flat, _allow_fake_constant=True)(*varying.values())
    # Whether a write reaches an argument through reshape or contiguous is no longer in the graph.
    schemas = (getattr(node.target, "_schema", None) for node in module.graph.nodes)
    noticed.reads_strides |= any(schema.is_mutable for schema in schemas if schema)
    with without_autocast():
        return returned[1].unflatten(fx.Interpreter(module).run(*varying.values()))
