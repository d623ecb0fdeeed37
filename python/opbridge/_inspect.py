"""Summaries and drawings of modules, graphs, params files and bundles."""

import json
import os
from collections.abc import Iterator
from typing import Any

from opbridge import _native
from opbridge._library import StrPath

Description = dict[str, Any]


def describe(path: StrPath, *, list_nodes: bool = False) -> Description:
    description: Description = json.loads(_native.describe(os.fsencode(path), list_nodes))
    return description


def _printable(text: str) -> str:
    return text if text.isprintable() else repr(text)


def _type(tensor: Description) -> str:
    return f"{tensor['dtype']}[{', '.join(map(str, tensor['shape']))}]"


def _listing(title: str, items: list[str]) -> Iterator[str]:
    yield f"{title} ({len(items)}):"
    yield from (f"  {item}" for item in items)


def summary(description: Description) -> Iterator[str]:
    for key in ("kind", "format_version", "graph_kind", "module_name", "nodes", "kernel_nodes"):
        if key in description:
            yield f"{key.replace('_', ' ')}: {_printable(str(description[key]))}"
    for key in ("storage_bytes", "tensor_bytes"):
        if key in description:
            yield f"{key.replace('_', ' ')}: {description[key]:,}"
    for key in ("inputs", "outputs", "tensors"):
        if key in description:
            items = [f"{_printable(item['name'])}: {_type(item)}" for item in description[key]]
            yield from _listing(key, items)
    for key in ("ops", "kernels", "embedded"):
        if key in description:
            yield from _listing(key, [_printable(item) for item in description[key]])
    if "sections" in description:
        sizes = description["sections"].items()
        yield from _listing("sections", [f"{_printable(name)}: {n:,} bytes" for name, n in sizes])


def _label(text: str) -> str:
    escaped = _printable(text).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
    return f'label="{escaped}"'


def dot(description: Description) -> Iterator[str]:
    """The graph in Graphviz's language. Needs a description that lists its nodes."""
    values = description["values"]

    def edge(value: int, target: str) -> str:
        return f"  n{values[value]['node']} -> {target} [{_label(_type(values[value]))}];"

    yield "digraph {"
    for number, node in enumerate(description["node_list"]):
        shape = "box" if node["function"] else "ellipse"
        yield f"  n{number} [{_label(node['name'])}, shape={shape}];"
        yield from (edge(value, f"n{number}") for value in node["inputs"])
    for number, value in enumerate(description["heads"]):
        yield f'  out{number} [label="output {number}", shape=plaintext];'
        yield edge(value, f"out{number}")
    yield "}"
