"""What the compiler's tests share."""

import contextlib
import os
import re
from unittest import mock

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from opbridge import GraphModule
from opbridge._compiler.decompositions import decompositions
from opbridge._compiler.importer import Importer
from opbridge._compiler.roles import Roles
from opbridge._compiler.split import split

#: Set to run every sample and many more seeds, which takes hours.
THOROUGH = bool(os.environ.get("OPBRIDGE_TEST_THOROUGH"))


def trace(function, *inputs, symbolic=False):
    mode = "symbolic" if symbolic else "fake"
    return make_fx(function, decompositions(), mode, _allow_non_fake_inputs=True)(*inputs)


def compile_traced(traced):
    """As the backend does, but far sooner than through Dynamo."""
    return split(traced, Roles(traced.graph), "test")


def explain(net):
    if isinstance(net, torch.fx.GraphModule):
        return "".join(part.explain() for part in net.children() if isinstance(part, GraphModule))
    return net.explain()


@contextlib.contextmanager
def explained():
    """Afterwards, the list has what `explain` says of each graph that was compiled meanwhile."""
    graphs, texts, original = [], [], Importer.compile

    def compile_and_note(*args, **kwargs):
        graphs.append(original(*args, **kwargs))
        return graphs[-1]

    torch.compiler.reset()
    with mock.patch.object(Importer, "compile", compile_and_note):
        yield texts
    texts += [graph.explain().decode() for graph in graphs]


def steps(net):
    """Such as ["reduction: mul, sum", "aten::mm"]."""
    found = re.findall(
        r"^  (?:fused (.*) -> |(?:call|kernel) (\S+?):? )", explain(net), re.MULTILINE
    )
    return [fused or call for fused, call in found]


def arena(net):
    """Its size, and the most of it that is live at once."""
    return tuple(map(int, re.search(r"arena of (\d+) bytes \((\d+) live", explain(net)).groups()))
