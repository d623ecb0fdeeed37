"""What only a GPU can get wrong: streams, capture, waiting, and 32-bit indices."""

import subprocess
import sys

import pytest
import torch

from library.checks import check
from opbridge import ops


def capturable_kernels(x):
    """Runs each op but AdamW forward and backward on `x`, of shape [2, 8, 64]."""
    x = x.detach().requires_grad_()
    table = x.detach()[0]
    weight = table[0].clone().requires_grad_()
    hidden = ops.rope(ops.rms_norm(x, weight), table, table)
    logits = ops.vadd(ops.swiglu(hidden, x), weight)
    loss = ops.cross_entropy(logits, x.argmax(-1))
    hidden = ops.geglu(*ops.add_rms_norm(hidden, x, weight))
    loss = loss + ops.linear_cross_entropy(hidden, table * weight, x.argmax(-1) % 8)
    loss = loss + sum(ops.linear_log_probs(hidden, table, x.argmin(-1) % 8)).mean()
    return loss.detach(), *torch.autograd.grad(loss, (x, weight))


def every_kernel(x):
    loss, grad_x, grad_weight = capturable_kernels(x)
    stepped = x[0, 0].clone()
    ops.adamw_step_(stepped, grad_weight, torch.zeros_like(stepped), torch.ones_like(stepped), 1)
    return loss, grad_x, stepped


def test_capture_and_replay(gpu):
    """Capture also fails if any kernel waits for the device."""
    x = torch.randn(2, 8, 64, device=gpu)
    capturable_kernels(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = capturable_kernels(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(captured, capturable_kernels(x), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_nothing_waits_for_the_device(gpu, dtype):
    x = torch.randn(2, 8, 64, device=gpu, dtype=dtype)
    expected = every_kernel(x)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = every_kernel(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def test_a_side_stream_behind_a_slow_producer(gpu):
    values = torch.randn(2, 8, 64, device=gpu)
    x = torch.zeros_like(values)
    expected = every_kernel(values)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        every_kernel(x)  # A first allocation on the stream could wait for the producer.
        torch.cuda._sleep(200_000_000)
        actual = every_kernel(x.copy_(values))
    torch.cuda.synchronize()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("call", ["cross_entropy(x, target)", "linear_cross_entropy(x, x, target)"])
def test_a_target_out_of_range_stops_the_device(gpu, call):
    program = f"""
import torch, opbridge
x, target = torch.zeros(2, 5, device="{gpu}"), torch.tensor([0, 5], device="{gpu}")
print(opbridge.ops.{call}.item())
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode != 0
    assert "a target is out of range" in result.stdout + result.stderr


def test_many_rows_for_each_block(gpu):
    for rows, width in [(5000, 1024), (3001, 1027), (40_000, 4104)]:
        check("rms_norm", torch.randn(rows, width, device=gpu), torch.randn(width, device=gpu))


@pytest.mark.parametrize("width", [4096, 4098])
def test_more_than_2_to_the_31_elements(gpu, width):
    """The last rows must come out as they do alone."""
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 30e9:
        pytest.skip("needs 30 GB of GPU memory")
    x = torch.zeros(2**17 + 1, 4, width, device=gpu, dtype=torch.bfloat16)
    last = x[-1:].normal_().clone()
    table = last[0]
    for op in [
        lambda x: ops.vadd(x, table[0]),
        lambda x: ops.swiglu_backward(x, x, x)[0],
        lambda x: ops.rms_norm(x, table[0]),
        lambda x: ops.rms_norm_backward(x, x, table[0], 1e-6)[0],
        lambda x: ops.rope(x, table, table),
    ]:
        assert torch.equal(op(x)[-1:], op(last))

    def loss_and_gradient(logits):
        target = torch.full(logits.shape[:-1], -100, device=gpu)
        target[-1] = 7
        loss = ops.cross_entropy(logits.requires_grad_(), target)
        return loss, torch.autograd.grad(loss, logits)[0][-1:]

    torch.testing.assert_close(loss_and_gradient(x), loss_and_gradient(last))
