"""Selective checkpointing, whose policy must know the ops that run as private twins."""

import functools

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from support import compiled, leaf


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(op.name())
        return op(*args, **(kwargs or {}))


def selective(function, policy, **options):
    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    return lambda x: checkpoint(function, x, use_reentrant=False, context_fn=contexts, **options)


def ops_in_backward(y):
    with Recorder() as recorder:
        y.sum().backward()
    return recorder.names


@pytest.mark.parametrize("is_listed", [False, True])
def test_an_op_with_saved_outputs(calculus, is_listed):
    x = leaf(3)
    kept = [torch.ops.calculus.kept.default] if is_listed else []
    y = selective(lambda x: calculus.kept(x).sin(), kept)(x)
    assert ("calculus::_kept_with_saved" in ops_in_backward(y)) != is_listed
    assert_close(x.grad, 2 * x * (x * x).cos())


@pytest.mark.parametrize("is_listed", [False, True])
def test_compiling_follows_the_list(calculus, is_listed):
    graphs = []

    def note(graph, _inputs):
        graphs.append(graph.code)
        return make_boxed_func(graph)

    backend = aot_autograd(fw_compiler=note, partition_fn=min_cut_rematerialization_partition)
    kept = [torch.ops.calculus.kept.default] if is_listed else []
    compiled(selective(lambda x: calculus.kept(x).sin(), kept), backend)(leaf(3)).sum().backward()
    assert ("_kept_with_saved" in graphs[1]) != is_listed


@pytest.mark.parametrize("preserve_rng_state", [False, True])
def test_a_kept_random_op_has_its_own_mask_in_the_backward(interfaces, preserve_rng_state):
    def model(x):
        return interfaces.dropout(x).square()

    x = torch.ones(100, requires_grad=True)
    kept = [torch.ops.interfaces.dropout.default]
    y = selective(model, kept, preserve_rng_state=preserve_rng_state)(x)
    assert "interfaces::_dropout_with_rng" not in ops_in_backward(y)
    assert_close(x.grad, 2 * y)


def test_later_random_ops_are_computed_again_alike(interfaces):
    x = torch.ones(100, requires_grad=True)
    kept = [torch.ops.interfaces.dropout.default]
    y = selective(lambda x: interfaces.dropout(x) * torch.rand(100), kept)(x)
    y.sum().backward()
    assert_close(x.grad, y)


def test_a_policy_sees_the_call_as_it_was_written(interfaces):
    seen = []
    x = leaf(3)
    selective(lambda x: interfaces.dropout(x, 0.25), lambda _, *call: bool(seen.append(call)))(x)
    assert seen == [(torch.ops.interfaces.dropout.default, x, 0.25)]
