"""The package's modules import each other in one direction, even inside functions."""

import ast
import graphlib

from support import ROOT


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_there_is_no_cycle():
    paths = (ROOT / "python").rglob("*.py")
    modules = {
        ".".join(path.relative_to(ROOT / "python").with_suffix("").parts): path for path in paths
    }
    graph = {name: modules.keys() & imports_of(path) for name, path in modules.items()}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("opbridge._compiled") < order.index("opbridge._compiler.exported")
