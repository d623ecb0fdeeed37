"""The loss head under PyTorch's compilers and transforms, and what it allocates."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import opbridge
from library.test_loss_head import make_head, plain_log_probs, plain_loss
from opbridge import ops


class Head(nn.Module):
    def __init__(self, loss=ops.linear_cross_entropy, log_probs=ops.linear_log_probs):
        super().__init__()
        self.loss, self.log_probs = loss, log_probs

    def forward(self, hidden, weight, target):
        log_prob, entropy = self.log_probs(hidden, weight, target, scale=0.5)
        return self.loss(hidden, weight, target, softcap=4.0) * 3 + (log_prob * entropy).mean()


def assert_trains_as_plain(function, device, rows=(3, 7)):
    inputs = make_head(device, rows=rows)[:3]
    losses = function(*inputs), Head(plain_loss, plain_log_probs)(*inputs)
    torch.testing.assert_close(*([x, *torch.autograd.grad(x, inputs[:2])] for x in losses))


@pytest.mark.parametrize("backend", ["aot_eager", "opbridge"])
def test_torch_compile_at_any_size(backend, device):
    torch.compiler.reset()
    compiled = torch.compile(Head(), backend=backend, fullgraph=True, dynamic=True)
    assert_trains_as_plain(compiled, device)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_trains_as_plain(compiled, device, rows=(4, 9))


def test_an_export_without_gradients_still_trains():
    inputs = tuple(x.detach() for x in make_head("cpu")[:3])
    with torch.no_grad():
        program = torch.export.export(Head(), inputs)
    assert_trains_as_plain(program.module(), "cpu")
    with pytest.raises(RuntimeError, match="before run_decompositions"):
        assert_trains_as_plain(program.run_decompositions().module(), "cpu")


def test_opbridge_compile():
    assert_trains_as_plain(opbridge.compile(Head(), make_head("cpu")[:3]), "cpu")


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpoints(use_reentrant):
    inputs = make_head("cpu")[:3]
    expected = torch.autograd.grad(Head()(*inputs), inputs[:2])
    checkpoint(Head(), *inputs, use_reentrant=use_reentrant).backward()
    torch.testing.assert_close((inputs[0].grad, inputs[1].grad), expected)


def test_gradients_for_each_sample():
    inputs = make_head("cpu")[:3]
    actual, expected = (
        torch.func.vmap(torch.func.grad(head, argnums=1), in_dims=(0, None, 0))(*inputs)
        for head in (Head(), Head(plain_loss, plain_log_probs))
    )
    torch.testing.assert_close(actual, expected)


def test_inference_mode():
    inputs = make_head("cpu")[:3]
    with torch.inference_mode():
        torch.testing.assert_close(Head()(*inputs), Head(plain_loss, plain_log_probs)(*inputs))


def test_no_allocation_is_near_the_size_of_the_logits():
    inputs = make_head("cpu", rows=[1024], width=8, classes=8192)[:3]
    with torch.profiler.profile(profile_memory=True) as profile:
        Head()(*inputs).backward()
    events = profile.profiler.kineto_results.events()
    assert 0 < max(e.nbytes() for e in events if e.name() == "[memory]") < 1024 * 8192 * 4 / 3
