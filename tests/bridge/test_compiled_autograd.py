"""Backwards that compiled autograd records."""

import pytest
import torch
from torch._dynamo import compiled_autograd
from torch._dynamo.utils import counters
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from opbridge import ops
from support import leaf


def backward(loss, fullgraph=True):
    with compiled_autograd._enable(
        lambda graph: torch.compile(graph, backend="aot_eager", fullgraph=fullgraph, dynamic=True)
    ):
        loss.backward()


def assert_same_gradients(function, *leaves, **options):
    torch.manual_seed(1)
    expected = torch.autograd.grad(function(*leaves), leaves)
    torch.manual_seed(1)
    backward(function(*leaves), **options)
    assert_close([x.grad for x in leaves], list(expected))


def test_saved_tensors_broadcasts_and_absent_values(calculus):
    def model(x, y):
        square, _unused = calculus.square_and_slope(calculus.affine(calculus.kept(x), None))
        return calculus.mul(square, y).sum()

    counters.clear()
    for rows in 3, 5, 7:
        assert_same_gradients(model, leaf(rows, 1, 2), leaf(4, 2))
    assert counters["compiled_autograd"]["captures"] == 1


def test_scalars_are_not_taken_from_an_earlier_run(interfaces):
    def model(scale, height, activation):
        def run(x, weight):
            y = interfaces.causal_conv1d(x, weight, activation=activation)
            region = torch.tensor([[0, 0.5, 1, 4, 2.5]])
            return interfaces.roi_align(y[None], region, height, 2, scale).sum()

        return run

    for scalars in (1, 3, "none"), (1.001, 3, "none"), (1, 4, "none"), (1, 3, "relu"):
        assert_same_gradients(model(*scalars), leaf(2, 3, 5), leaf(3, 2))


def test_checkpointed_bundled_ops_and_dropout(interfaces):
    def block(x, weight):
        hidden = interfaces.dropout(ops.rms_norm(x, weight))
        return ops.cross_entropy(ops.swiglu(hidden, x), torch.tensor([0, 3]))

    assert_same_gradients(
        lambda *xs: checkpoint(block, *xs, use_reentrant=False),
        leaf(2, 8),
        leaf(8),
        fullgraph=False,
    )


@pytest.mark.parametrize("record", [False, True])
def test_the_backend_under_checkpointing(record):
    def block(x, weight):
        return ops.swiglu(ops.rms_norm(x.sin(), weight), x).tanh()

    def model(x, weight):
        return checkpoint(block, x, weight, use_reentrant=False).sum()

    leaves = leaf(2, 8), leaf(8)
    loss = torch.compile(model, backend="opbridge", fullgraph=True)(*leaves)
    backward(loss, fullgraph=False) if record else loss.backward()
    assert_close(tuple(x.grad for x in leaves), torch.autograd.grad(block(*leaves).sum(), leaves))


def test_a_missing_backward_raises(calculus):
    x = leaf(2)
    with pytest.raises(RuntimeError, match=r"calculus::no_rule: .* has no backward"):
        backward((calculus.no_rule(x) + x).sum(), fullgraph=False)
