"""Compiled kernels that know nothing of PyTorch, as complete PyTorch operators."""

from opbridge import _installation, testing
from opbridge._compile import compile
from opbridge._graph import GraphModule
from opbridge._installation import cmake_dir, include_dir, plugin_path
from opbridge._library import Library, load, load_source
from opbridge._load_graph import load_graph

#: The bundled kernels. Loaded at once, so that exported programs and pickles can name them.
ops = load(_installation.ROOT / "lib" / "opbridge_ops.so", namespace="opbridge_ops")

__all__ = [
    "GraphModule",
    "Library",
    "cmake_dir",
    "compile",
    "include_dir",
    "load",
    "load_graph",
    "load_source",
    "ops",
    "plugin_path",
    "testing",
]
