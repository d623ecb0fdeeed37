"""What the importer makes of graphs on a GPU. Fake tensors stand in, so none is needed."""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch._subclasses.functional_tensor import dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx

import opbridge
from opbridge._compiler.roles import Roles
from support.cuda_emulator import list_steps

aten = torch.ops.aten


def graph_of(function, *shapes, dtype=torch.float16):
    with FakeTensorMode():
        inputs = [torch.empty(shape, device="cuda", dtype=dtype) for shape in shapes]
        return make_fx(function, tracing_mode="fake")(*inputs).graph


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
    graph = graph_of(lambda *inputs: after(dense(*inputs)), [4, 256], [256, 8], [8], dtype=dtype)
    listing, *_ = list_steps(graph, lambda node: node.meta["val"].shape)
    first, *others = (step["name"] for step in listing["steps"])
    assert (first, len(others)) == (("cublaslt.dense_bias_gelu", 0) if is_fused else ("addmm", 1))


@torch.library.custom_op("importing::unsafe", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def unsafe(x: torch.Tensor) -> torch.Tensor:
    return x + 1


unsafe.register_fake(torch.empty_like)


def adamw(*tensors):
    opbridge.ops.adamw_step_(*tensors, 1)


@pytest.mark.parametrize(
    ("function", "count", "op"),
    [
        (lambda x: unsafe(x.exp()).sin(), 1, "importing::unsafe"),
        (adamw, 4, "opbridge_ops::adamw_step_"),
    ],
)
def test_an_op_that_must_not_be_captured_is_left_to_pytorch_if_the_rest_is(function, count, op):
    graph = graph_of(dispatch_functionalize(function), *[[4]] * count)
    assert not Roles(graph).reasons
    assert f"{op} is tagged cudagraph_unsafe" in Roles(graph, cuda_graph=True).reasons.values()


def test_nodes_that_touch_the_cpu_are_left_to_pytorch():
    def function(x):
        return aten.neg(aten._to_copy(aten.exp(x), device=torch.device("cpu")))

    roles = Roles(graph_of(function, [4]))
    assert roles.device.type == "cuda"
    assert [node.name for node in roles.reasons] == ["_to_copy", "neg"]
