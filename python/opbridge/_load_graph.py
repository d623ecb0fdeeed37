"""Opens a graph of any kind."""

import os

from torch import nn

from opbridge import _native
from opbridge._compiled import compiled_module
from opbridge._graph import GraphModule
from opbridge._library import StrPath


def load_graph(
    path: StrPath,
    *,
    module: StrPath | None = None,
    params: StrPath | None = None,
    cuda_graph: bool = False,
) -> GraphModule:
    """Load a saved bundle, a library that TVM exported, or TVM's graph JSON with its ``module``.

    ``params`` is a file of weights, which add to and replace those in ``path``. It is refused if
    a tensor seems misnamed. The graph's other arguments are its inputs. Libraries and bundles are
    native code: load only those that you trust.

    A graph for CUDA gets its weights on the current GPU. With ``cuda_graph``, its launches are
    captured once and then replayed.
    """
    module_path, params_path = (None if at is None else os.fsencode(at) for at in (module, params))
    graph, weights = _native.load_graph(os.fsencode(path), module_path, params_path)
    if cuda_graph:
        graph = graph.with_cuda_graphs()
    wrap = compiled_module if graph.convention else GraphModule
    return wrap(graph, [nn.Parameter(weight, requires_grad=False) for weight in weights])
