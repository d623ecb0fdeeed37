"""A graph computes what was traced, whatever PyTorch's modes are when it is loaded or called."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import opbridge


@pytest.fixture(autouse=True)
def _restore():
    torch.compiler.reset()
    yield
    torch.set_default_dtype(torch.float32)


def uses_the_default(counts):
    return counts.sin(), counts * 0.1, counts > 256.5, torch.linspace(0, 1, 3), counts.atan2(counts)


@pytest.mark.parametrize("skipped", ["", "fuse,fold_constants"])
@pytest.mark.parametrize("traced", [torch.float32, torch.float64])
def test_the_default_dtype_of_the_trace_holds(traced, skipped, tmp_path, monkeypatch):
    monkeypatch.setenv("OPBRIDGE_SKIP_PASSES", skipped)
    counts = torch.tensor([1, 257, 1001])
    torch.set_default_dtype(traced)
    net, wanted = opbridge.compile(uses_the_default, counts), uses_the_default(counts)
    net.save(tmp_path / "net.opb")
    torch.set_default_dtype(torch.bfloat16)
    assert_close([net(counts), opbridge.load_graph(tmp_path / "net.opb")(counts)], [wanted] * 2)


def test_a_backward_keeps_the_default_dtype_of_its_forward():
    x, counts = torch.ones(3, requires_grad=True), torch.tensor([1, 257, 1001])
    y = torch.compile(lambda x: x * (counts * 0.1), backend="opbridge")(x)
    wanted = counts * 0.1
    torch.set_default_dtype(torch.bfloat16)
    assert_close(torch.autograd.grad(y.sum(), x)[0], wanted)


def test_a_model_that_pytorch_runs_parts_of():
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: x @ x, lambda x: x @ -x, [x]) * 2

    x = torch.rand(3, 3)
    net, wanted = opbridge.compile(function, x), function(x)
    with torch.autocast("cpu"):
        assert_close(net(x), wanted)
    torch.set_default_dtype(torch.float64)
    with pytest.raises(RuntimeError, match=r"default dtype is no longer torch\.float32"):
        net(x)


def test_autocast_round_a_compile_becomes_part_of_the_graph():
    layer, x = nn.Linear(4, 4), torch.randn(2, 4)

    def function(x):
        return layer(x), torch.einsum("ij,kj->ik", x, x)

    with torch.autocast("cpu"):
        function(x)  # Leaves a cast of the weight in autocast's cache.
        net = opbridge.compile(function, x)
    with torch.no_grad():
        layer.weight.neg_()
        with torch.autocast("cpu"):
            wanted = function(x)
        assert_close(net(x), wanted)


def test_autocast_inside_a_model():
    def function(x):
        with torch.autocast("cpu"):
            return torch.tensordot(x, x, 1)

    x = torch.randn(3, 3)
    assert_close(opbridge.compile(function, x)(x), function(x))


def test_graphs_from_inference_mode_run_outside_it(tmp_path):
    model, x = nn.BatchNorm1d(3), torch.randn(5, 3)
    with torch.inference_mode():
        frozen = opbridge.compile(model, x + 0, freeze=True)
        frozen.save(tmp_path / "net.opb")
        loaded = opbridge.load_graph(tmp_path / "net.opb")
    with torch.no_grad():
        assert_close([frozen(x), loaded(x)], [model(x)] * 2)
    assert_close([frozen.running_mean, loaded.running_mean], [model.running_mean] * 2)


def test_saved_tensor_hooks_may_change_strides():
    x, weight = torch.randn(9)[None].expand(4, 9), torch.randn(5, requires_grad=True)

    def function(x, weight):
        return (x.unfold(1, 5, 2) * weight).tanh().sum()

    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda x: x):
        y = torch.compile(function, backend="opbridge")(x, weight)
    assert_close(torch.autograd.grad(y, weight), torch.autograd.grad(function(x, weight), weight))


@pytest.mark.skipif("name" not in torch.compile.__kwdefaults__, reason="this PyTorch has no name=")
def test_a_compile_with_a_name():
    assert torch.compile(lambda x: x + 1, backend="opbridge", name="block")(torch.ones(1)) == 2
