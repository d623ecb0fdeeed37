"""Compiled kernels that know nothing of PyTorch, as complete PyTorch operators."""

from opbridge import _installation, optim, testing
from opbridge._compile import compile
from opbridge._formulas import bundled as _bundled
from opbridge._formulas import define as _define
from opbridge._formulas.define import formula, kernel
from opbridge._graph import GraphModule
from opbridge._inline import load_inline
from opbridge._installation import cmake_dir, include_dir, plugin_path
from opbridge._library import Library, load, load_source
from opbridge._load_graph import load_graph
from opbridge._losses import functions as _losses
from opbridge._patching import patch, unpatch

#: The bundled kernels. Loaded at once, so that exported programs and pickles can name them.
ops = load(_installation.ROOT / "lib" / "opbridge_ops.so", namespace="opbridge_ops")
_define.connect()
_bundled.give_formulas(ops)
_losses.add_to(ops)

__all__ = [
    "GraphModule",
    "Library",
    "cmake_dir",
    "compile",
    "formula",
    "include_dir",
    "kernel",
    "load",
    "load_graph",
    "load_inline",
    "load_source",
    "ops",
    "optim",
    "patch",
    "plugin_path",
    "testing",
    "unpatch",
]
