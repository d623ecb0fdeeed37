"""Outputs that the kernel sizes, and backwards that take the forward's extents."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import opbridge
from support import built_module, compiled, leaf

BOXES = torch.tensor([[0, 0, 2, 2], [0, 0, 2, 2.1], [5, 5, 6, 6], [1, 1, 3, 3]])
SCORES = torch.tensor([0.8, 0.9, 0.1, 0.5])
ROIS = torch.tensor([[1, 0.5, 1, 4, 3.5], [0, 2, 0, 3, 4]])


def test_nms(interfaces):
    assert interfaces.nms(BOXES, SCORES, 0.5).tolist() == [1, 3, 2]
    assert interfaces.nms(BOXES.t().contiguous().t(), SCORES, 0.1).tolist() == [1, 2]
    assert interfaces.nms(BOXES[:0], SCORES[:0], 0.5).shape == (0,)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_one_compiled_graph_serves_every_count(interfaces, backend):
    counter = CompileCounterWithBackend(backend)
    fast = compiled(lambda boxes: boxes[interfaces.nms(boxes, SCORES, 0.5)], counter)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_close(fast(BOXES), BOXES[[1, 3, 2]])
        assert_close(fast(BOXES[[0] * 4]), BOXES[:1])
    assert counter.frame_count == 1


def test_export(interfaces):
    class Model(torch.nn.Module):
        def forward(self, x):
            return interfaces.positives(x) * 2

    program = torch.export.export(Model(), (torch.ones(3),))
    assert program.module()(torch.tensor([1.0, -1, 2])).tolist() == [2, 4]


def test_gradients_through_a_dynamic_output(interfaces):
    x = torch.tensor([3.0, -1, 2], requires_grad=True)
    interfaces.positives(x).square().sum().backward()
    assert x.grad.tolist() == [6, 0, 4]
    torch.library.opcheck(torch.ops.interfaces.positives.default, (x,))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("forget", "did not allocate 'b'"),
        ("twice", "allocates 'a' twice"),
        ("disagree", "makes K both 1 and 2"),
        ("negative", "the size -1"),
        ("two_sizes", "2 sizes, but that has 1"),
        ("huge", "overflow"),
    ],
)
def test_a_kernel_that_sizes_its_outputs_wrongly(interfaces, mistake, message):
    with pytest.raises(RuntimeError, match=f"interfaces::missize: .*{message}"):
        interfaces.missize(torch.ones(1), mistake)


def test_what_cannot_know_the_size_raises(interfaces):
    with pytest.raises(RuntimeError, match="Call it in a loop"):
        torch.vmap(interfaces.positives)(torch.ones(2, 3))
    with pytest.raises(RuntimeError, match="data-dependent"):
        interfaces.positives(torch.ones(3, device="meta"))
    with pytest.raises(RuntimeError, match="only a module with a manifest"):
        opbridge.load(
            built_module("tests/kernels/modules/plain.c"),
            namespace="plain_dyn",
            ops={"sulk": "(x: T[N]) -> (y: T[dyn K])"},
        )


def test_roi_align_equals_grid_sample(interfaces):
    x = leaf(2, 3, 5, 5)
    middles = (torch.arange(2) + 0.5) / 2
    columns = ROIS[:, 1:2] + (ROIS[:, 3:4] - ROIS[:, 1:2]) * middles
    rows = ROIS[:, 2:3] + (ROIS[:, 4:5] - ROIS[:, 2:3]) * middles
    grid = torch.stack(torch.broadcast_tensors(columns[:, None], rows[:, :, None]), -1) * 2 / 5 - 1
    expected = F.grid_sample(x[[1, 0]], grid, align_corners=False)
    actual = interfaces.roi_align(x, ROIS, 2, 2)
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (actual, expected)))


def test_a_backward_given_extents_keeps_no_input_and_stays_symbolic(interfaces):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.shape) or t, lambda t: t
    ):
        interfaces.roi_align(leaf(2, 3, 5, 6), ROIS, 2, 2)
    assert saved == [ROIS.shape]

    counter = CompileCounterWithBackend("aot_eager")
    fast = compiled(lambda x: interfaces.roi_align(x, ROIS, 2, 2).sum(), counter, dynamic=True)
    for x in leaf(3, 4, 6, 7), leaf(4, 3, 9, 8):
        eager = interfaces.roi_align(x, ROIS, 2, 2).sum()
        assert_close(torch.autograd.grad(fast(x), x), torch.autograd.grad(eager, x))
    assert counter.frame_count == 1
