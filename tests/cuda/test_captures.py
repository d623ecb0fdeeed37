"""What must stay out of a CUDA graph, and what a capture must put up with."""

import contextlib
import threading

import pytest
import torch

import opbridge
from opbridge import ops
from support import needs_cuda

pytestmark = needs_cuda


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    yield
    torch.compiler.reset()


calls = []


@torch.library.custom_op("captures::add_count", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def add_count(x: torch.Tensor) -> torch.Tensor:
    calls.append(None)
    return x + len(calls)


@torch.library.custom_op("captures::disturb_once", mutates_args=())
def disturb_once(x: torch.Tensor) -> torch.Tensor:
    """Another thread waits for the device during the first capture, and is refused by CUDA."""

    def wait():
        with contextlib.suppress(RuntimeError):
            torch.cuda.synchronize()

    if torch.cuda.is_current_stream_capturing():
        calls.append(None)
        if len(calls) == 1:
            bystander = threading.Thread(target=wait)
            bystander.start()
            bystander.join()
    return x + 1


for each in (add_count, disturb_once):
    each.register_fake(torch.empty_like)


def counting(x):
    return add_count(x * 2) * 10


def test_the_backend_runs_an_unsafe_op_between_captures():
    compiled = torch.compile(counting, backend="opbridge", mode="reduce-overhead")
    x = torch.zeros(1, device="cuda")
    results = [compiled(x).item() for _ in range(5)]
    assert results == [10 * count for count in range(len(calls) - 4, len(calls) + 1)]


def test_a_whole_graph_with_an_unsafe_op_is_refused(tmp_path):
    x = torch.zeros(1, device="cuda")
    with pytest.raises(RuntimeError, match="is tagged cudagraph_unsafe"):
        opbridge.compile(counting, x, cuda_graph=True)
    opbridge.compile(counting, x).save(tmp_path / "net.opb")
    net = opbridge.load_graph(tmp_path / "net.opb", cuda_graph=True)
    net(x)
    with pytest.raises(RuntimeError, match="add_count: it cannot be captured"):
        net(x)


def test_adamw_refuses_a_users_capture():
    state = torch.ones(4, 8, device="cuda")
    ops.adamw_step_(*state, 1)
    refusal = pytest.raises(RuntimeError, match="adamw_step_: it cannot be captured")
    with refusal, torch.cuda.graph(torch.cuda.CUDAGraph()):
        ops.adamw_step_(*state, 2)


@pytest.mark.parametrize("backend", ["opbridge", "inductor"])
def test_adamw_takes_each_step_under_reduce_overhead(backend):
    def update(param, grad, mean, square, step):
        ops.adamw_step_(param, grad * 2, mean, square, step)

    compiled = torch.compile(update, backend=backend, mode="reduce-overhead")
    ours, eager = ([torch.ones(8, device="cuda") for _ in range(4)] for _ in range(2))
    for step in range(1, 7):
        compiled(*ours, step)
        update(*eager, step)
    torch.testing.assert_close(ours, eager)


def test_a_capture_that_another_thread_spoils_is_made_again():
    calls.clear()
    x = torch.zeros(3, device="cuda")
    net = opbridge.compile(lambda x: disturb_once(x) * 2, x, cuda_graph=True)
    assert [net(x.fill_(value))[0].item() for value in range(4)] == [2, 4, 6, 8]
    assert len(calls) == 2


def test_a_graph_whose_input_moves_leaves_nothing_in_inductors_pool():
    def inner(x):
        return x.flip(0).cumsum(0).sin()

    def thrice(run, x):
        return run(run(run(x * 0.5)))

    net = opbridge.compile(inner, torch.ones(32, device="cuda"), cuda_graph=True)
    outer = torch.compile(lambda x: thrice(net, x), mode="reduce-overhead", fullgraph=True)
    for x in torch.rand(5, 32, device="cuda"):
        torch.testing.assert_close(outer(x).clone(), thrice(inner, x), atol=1e-2, rtol=0)


def test_cudnn_times_no_kernels_during_the_capture_of_a_misaligned_input():
    conv = torch.nn.Conv2d(1, 4, 3).cuda().requires_grad_(False)
    values = torch.randn(400, device="cuda")
    images = [values[start : start + 225].view(1, 1, 15, 15) for start in (1, 5, 9, 64)]
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
        net = opbridge.compile(conv, images[0], cuda_graph=True)
        torch.testing.assert_close([*map(net, images)], [*map(conv, images)], atol=1e-4, rtol=0)
