"""What the importer makes of graphs on a GPU. Fake tensors stand in, so none is needed."""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from opbridge._compiler.epilogues import fuse_epilogues
from opbridge._compiler.roles import Roles

aten = torch.ops.aten


def graph_of(function, *shapes, dtype=torch.float16):
    with FakeTensorMode():
        inputs = [torch.empty(shape, device="cuda", dtype=dtype) for shape in shapes]
        return make_fx(function, tracing_mode="fake")(*inputs).graph


def calls(graph):
    return [node.target.overloadpacket for node in graph.nodes if node.op == "call_function"]


def dense(x, weight, bias):
    return aten.view(aten.addmm(bias, x, weight), [2, 2, 8])


@pytest.mark.parametrize(
    ("after", "dtype", "is_fused"),
    [
        (lambda y: F.gelu(y, approximate="tanh"), torch.float16, True),
        (lambda y: F.gelu(y, approximate="tanh"), torch.float32, False),
        (lambda y: (F.gelu(y, approximate="tanh"), y), torch.float16, False),
        (F.gelu, torch.float16, False),
        (F.relu, torch.float16, False),
    ],
)
def test_only_a_safe_activation_goes_to_cublas(after, dtype, is_fused):
    graph = graph_of(lambda *inputs: after(dense(*inputs)), [4, 8], [8, 8], [8], dtype=dtype)
    before = calls(graph)
    fuse_epilogues(graph)
    graph.lint()
    assert calls(graph) == ([aten._addmm_activation, aten.view] if is_fused else before)


def test_nodes_that_touch_the_cpu_are_left_to_pytorch():
    def function(x):
        return aten.neg(aten._to_copy(aten.exp(x), device=torch.device("cpu")))

    roles = Roles(graph_of(function, [4]))
    assert roles.device.type == "cuda"
    assert [node.name for node in roles.reasons] == ["_to_copy", "neg"]
