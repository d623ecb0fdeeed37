"""An ``ExportedProgram`` as a model, with the example and the shapes that it was exported for."""

from typing import Any

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from opbridge._compiler.recording import Arguments
from opbridge._compiler.sizes import expression


def example_of(program: ExportedProgram) -> Arguments:
    if program.example_inputs is None:
        raise ValueError(
            "opbridge.compile: this ExportedProgram holds no example inputs. Pass some."
        )
    args, kwargs = program.example_inputs
    return tuple(args), dict(kwargs)


def shapes_of(program: ExportedProgram, example: Arguments) -> Any:
    """Lets the axes of the example vary that the program does. Its own checks tie them together."""
    nodes = program.graph.find_nodes(op="placeholder")
    specs = zip(nodes, program.graph_signature.input_specs, strict=True)
    traced = [node.meta.get("val") for node, spec in specs if spec.kind is InputKind.USER_INPUT]
    shapes: Any = torch.export.ShapesCollection()
    for given, value in zip(pytree.tree_leaves(example), traced, strict=False):
        sizes = map(expression, value.shape if isinstance(value, Tensor) else ())
        axes = {at: _like(program, size) for at, size in enumerate(sizes) if not size.is_Integer}
        if axes and isinstance(given, Tensor):
            shapes[given] = axes
    return shapes


def _like(program: ExportedProgram, size: Any) -> Any:
    bounds = program.range_constraints.get(size)
    if bounds is None:
        return Dim.AUTO
    return Dim.AUTO(
        min=int(bounds.lower), max=int(bounds.upper) if bounds.upper.is_Integer else None
    )
