"""Devices and streams. The same logic runs without a GPU in tests/kernels/call_test.cpp."""

import shutil

import pytest
import torch

import opbridge
from support import ROOT, needs_cuda


@pytest.fixture(scope="module")
def lib():
    if shutil.which("nvcc") is None:
        pytest.skip("no nvcc")
    sources = [ROOT / "tests/bridge/modules" / name for name in ("streams.cu", "streams.cpp")]
    return opbridge.load_source(sources, namespace="streams")


def test_a_module_with_device_code_loads_and_runs_on_the_cpu(lib):
    assert lib.twice(torch.ones(1)).item() == 2


@needs_cuda
def test_values_and_gradients(lib):
    x = torch.randn(33, 7, device="cuda", requires_grad=True)
    y = lib.twice(x.t()[1:])
    y.sum().backward()
    assert torch.equal(y, 2 * x.t()[1:])
    assert x.grad.tolist() == [[0] + [2] * 6] * 33
    assert lib.twice(x[:0]).shape == (0, 7)
    torch.library.opcheck(torch.ops.streams.twice.default, (x.detach().requires_grad_(),))


@needs_cuda
def test_a_side_stream_behind_a_slow_producer(lib):
    x = torch.zeros(1000, device="cuda")
    lib.twice(x), x.fill_(0)  # Loading a kernel's code would wait for the producer.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        lib.twice(x)
        torch.cuda._sleep(200_000_000)
        y = lib.twice(x.fill_(7))
    torch.cuda.synchronize()
    assert y.tolist() == [14] * 1000


@needs_cuda
def test_graph_capture(lib):
    x = torch.zeros(1000, device="cuda")
    lib.twice(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = lib.twice(x)
    x.fill_(7)
    graph.replay()
    assert y.tolist() == [14] * 1000


@needs_cuda
def test_a_captured_random_op_draws_on_each_replay(lib):
    x = torch.zeros(1, device="cuda")
    seeded = lib.draw(x, 3)
    torch.manual_seed(0)
    assert torch.equal(lib.draw(x, 3), seeded)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = lib.draw(x, 3)
    graph.replay()
    first = y.tolist()
    graph.replay()
    assert len({*first, *y.tolist()}) == 6


@needs_cuda
def test_the_workspace_comes_from_the_caching_allocator_and_goes_back(lib):
    x = torch.zeros(2**20, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with pytest.raises(RuntimeError, match="asked to fail"):
        lib.twice(x, True)
    assert torch.cuda.max_memory_allocated() - before >= 2 * x.nbytes
    assert torch.cuda.memory_allocated() == before


@needs_cuda
def test_mixed_devices_and_missing_kernels_raise(calculus):
    x = torch.ones(1, device="cuda")
    with pytest.raises(RuntimeError, match="'b' is on cpu, but 'a' is on cuda:0"):
        calculus.mul(x, torch.ones(1))
    with pytest.raises(RuntimeError, match="no CUDA kernel"):
        calculus.mul(x, x)


@needs_cuda
def test_autocast_promotes(lib):
    x = torch.ones(1, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        assert opbridge.ops.vadd(x, x.bfloat16()).dtype == torch.float32


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_another_device_than_the_current_one(lib):
    y = lib.twice(torch.ones(4, device="cuda:1"))
    assert (y.tolist(), y.device.index, torch.cuda.current_device()) == ([2] * 4, 1, 0)
