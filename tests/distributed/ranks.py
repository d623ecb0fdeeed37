"""What each of two gloo ranks runs. It saves a result or a traceback for every scenario."""

import copy
import datetime
import os
import sys
import time
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import opbridge
from opbridge import ops

ROOT = Path(__file__).parents[2]
SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


class Block(nn.Module):
    def __init__(self, softplus):
        super().__init__()
        self.softplus = softplus
        self.gain = nn.Parameter(torch.rand(6))
        self.gate, self.up = nn.Linear(6, 6), nn.Linear(6, 6)

    def forward(self, x):
        normed = ops.rms_norm(x, self.gain)
        return x + ops.swiglu(self.gate(normed), self.softplus(self.up(normed)))


def make_model():
    """Each rank builds the module, into a cache that starts empty."""
    lib = opbridge.load_source(ROOT / "examples/softplus/softplus.cpp", namespace="ranks")
    return nn.Sequential(Block(lib.softplus), Block(lib.softplus))


def train(model, rows):
    """The weights after three steps on these rows of each batch."""
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    random = torch.Generator().manual_seed(1)
    for _ in range(3):
        x, target = torch.randn(8, 6, generator=random), torch.randint(6, [8], generator=random)
        ops.cross_entropy(model(x[rows]), target[rows]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return [whole(parameter.detach()) for parameter in model.parameters()]


def whole(x):
    return x.full_tensor() if hasattr(x, "full_tensor") else x


def assert_trains_as_one_process(wrap):
    model = make_model()
    expected = train(copy.deepcopy(model), slice(None))
    torch.testing.assert_close(train(wrap(model), slice(dist.get_rank(), None, 2)), expected)


def shard_fully(model, blocks=None):
    from torch.distributed.fsdp import fully_shard

    for module in (*(blocks or model), model):
        fully_shard(module, mesh=mesh())
    return model


@scenario
def ddp():
    assert_trains_as_one_process(nn.parallel.DistributedDataParallel)


@scenario
def fsdp():
    assert_trains_as_one_process(shard_fully)


def compiled_blocks(model):
    for block in model:
        block.compile(backend="opbridge", fullgraph=True)
    return model


@scenario
def ddp_round_compiled_blocks():
    assert_trains_as_one_process(
        lambda model: nn.parallel.DistributedDataParallel(compiled_blocks(model))
    )


@scenario
def compiled_ddp():
    assert_trains_as_one_process(
        lambda model: torch.compile(nn.parallel.DistributedDataParallel(model), backend="opbridge")
    )


@scenario
def fsdp_round_compiled_blocks():
    assert_trains_as_one_process(lambda model: shard_fully(compiled_blocks(model)))


@scenario
def a_graph_reads_the_weights_that_fsdp_gathers():
    model, x = make_model(), torch.randn(4, 6)
    with torch.no_grad():
        expected = model(x)
        graphs = nn.Sequential(*(opbridge.compile(block, x) for block in model))
        torch.testing.assert_close(shard_fully(graphs)(x), expected)


def mesh():
    return dist.device_mesh.init_device_mesh("cpu", [2])


def spread(x, dim=None):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    placement = Replicate() if dim is None else Shard(dim)
    return distribute_tensor(x.detach().clone(), mesh(), [placement]).requires_grad_(
        x.requires_grad
    )


def assert_matches_unsharded(function, tensors, dims, *, local):
    """If `local`, neither the forward nor the backward may communicate."""
    from torch.distributed.tensor.debug import CommDebugMode

    expected = function(*tensors)
    upstream = torch.randn_like(expected)
    sharded = list(map(spread, tensors, dims))
    placement = function(*sharded).placements[0]
    sharded_upstream = spread(upstream, getattr(placement, "dim", None))

    def gradients(y, inputs, seed):
        return torch.autograd.grad(y, [x for x in inputs if x.requires_grad], seed)

    with CommDebugMode() as communication:
        actual = function(*sharded)
        grads = gradients(actual, sharded, sharded_upstream)
    assert (communication.get_total_counts() == 0) == local
    assert placement.is_shard() == local
    torch.testing.assert_close(
        [*map(whole, (actual, *grads))], [expected, *gradients(expected, tensors, upstream)]
    )


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


@scenario
def rows_stay_on_their_ranks():
    for shape, dim in ((4, 3, 6), 0), ((4, 3, 6), 1), ((1, 5, 6), 1):
        assert_matches_unsharded(ops.rms_norm, [leaf(*shape), leaf(6)], [dim, None], local=True)
    assert_matches_unsharded(ops.swiglu, [leaf(5, 4), leaf(5, 4)], [None, 1], local=True)
    assert_matches_unsharded(ops.vadd, [leaf(5, 4), torch.randn(1, 4)], [0, None], local=True)
    assert_matches_unsharded(ops.vadd, [leaf(5, 4), leaf(4)], [0, None], local=True)
    for angles in torch.randn(2, 3, 4), torch.randn(2, 5, 3, 4):
        assert_matches_unsharded(ops.rope, [leaf(5, 2, 3, 4), *angles], [0, None, None], local=True)


@scenario
def other_shardings_are_gathered():
    assert_matches_unsharded(ops.rms_norm, [leaf(4, 6), leaf(6)], [1, 0], local=False)
    assert_matches_unsharded(
        ops.cross_entropy, [leaf(5, 6), torch.randint(6, [5])], [0, 0], local=False
    )


@scenario
def partial_sums_are_reduced_first():
    a, b, gain = torch.randn(4, 6), torch.randn(6, 5), torch.randn(5)
    actual = ops.rms_norm(spread(a, 1) @ spread(b, 0), spread(gain))
    torch.testing.assert_close(whole(actual), ops.rms_norm(a @ b, gain))


@scenario
def writes_in_place():
    for dims in [0, 0, 0, 0], [0, 1, None, 1], [None, 0, None, None]:
        tensors = list(torch.rand(4, 5, 3))
        sharded = list(map(spread, tensors, dims))
        for arguments in tensors, sharded:
            ops.adamw_step_(*arguments, 1, lr=0.1)
        torch.testing.assert_close(list(map(whole, sharded)), tensors)


@scenario
def compiled_dtensors():
    x, gain = leaf(4, 6), leaf(6)
    sharded = spread(x, 0), spread(gain)
    torch.compile(ops.rms_norm, backend="aot_eager", fullgraph=True)(
        *sharded
    ).square().sum().backward()
    expected = torch.autograd.grad(ops.rms_norm(x, gain).square().sum(), (x, gain))
    torch.testing.assert_close([whole(x.grad) for x in sharded], list(expected))


@scenario
def a_tensor_parallel_mlp_has_eagers_loss_curve():
    from torch.distributed.tensor import parallel

    whole_model = nn.Sequential(nn.Linear(6, 16), nn.GELU(), nn.Linear(16, 6))
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    shared = parallel.parallelize_module(copy.deepcopy(whole_model), mesh(), plan)
    x, curves = torch.randn(8, 6), []
    for model in shared, whole_model:

        def loss_of(x, model=model):
            return (model(x) - x).square().mean()

        if model is shared:
            loss_of = torch.compile(loss_of, backend="opbridge", fullgraph=True)
        optimizer = torch.optim.SGD(model.parameters(), 0.2, foreach=False)
        curves.append([])
        for _ in range(6):
            time.sleep(0.05 * dist.get_rank())  # The other rank then gets to each sum first.
            loss = loss_of(x.clone().requires_grad_())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            curves[-1].append(loss.item())
    torch.testing.assert_close(*curves)


@scenario
def collectives_in_an_exported_graph():
    from torch.distributed._functional_collectives import all_reduce

    net = opbridge.compile(lambda x: all_reduce(x + 1, "sum", dist.group.WORLD) * 2, torch.ones(3))
    time.sleep(0.1 * dist.get_rank())
    assert net(torch.full([3], 1.0 + dist.get_rank())).tolist() == [10] * 3


@opbridge.formula("(x: T[..., D], gain: T[D]) -> (y: T[..., D]) @rowwise", namespace="ranks")
def wave(x, gain):
    return (x * gain).sin()


class Wave(nn.Linear):
    def forward(self, x):
        return wave(x @ self.weight, self.bias)


@scenario
def formulas_and_compiled_models_under_ddp():
    model = Wave(6, 6)
    expected = train(copy.deepcopy(model), slice(None))
    rows = slice(4 * dist.get_rank(), 4 * dist.get_rank() + 4)
    for each in copy.deepcopy(model), opbridge.compile(model, torch.ones(4, 6)):
        torch.testing.assert_close(train(nn.parallel.DistributedDataParallel(each), rows), expected)


@scenario
def a_formula_keeps_its_rows_sharded():
    x, gain = torch.randn(4, 3, requires_grad=True), torch.randn(3, requires_grad=True)
    parts = spread(x, 0), spread(gain)
    y = wave(*parts)
    assert y.placements == parts[0].placements
    ours, theirs = (
        torch.autograd.grad(y.sum(), parts),
        torch.autograd.grad(wave(x, gain).sum(), (x, gain)),
    )
    torch.testing.assert_close(list(map(whole, ours)), list(theirs))


def assert_a_patched_model_trains_as_a_plain_one(wrap):
    sys.path.append(str(ROOT / "tests"))
    from patching.models import EVERY_OP, WORDS, make_model, ops_called

    def fine_tune(model, optimizer_class, rows):
        optimizer = optimizer_class(model.parameters(), 0.01, eps=1e-3)
        for tokens in batches:
            model(tokens[rows], labels=tokens[rows]).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return [whole(parameter.detach()) for parameter in model.parameters()]

    plain, batches = make_model(), torch.randint(WORDS, (3, 4, 7))
    model = wrap(copy.deepcopy(plain))
    actual = fine_tune(model, opbridge.optim.AdamW, slice(dist.get_rank(), None, 2))
    expected = fine_tune(plain, torch.optim.AdamW, slice(None))
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)
    assert ops_called(model) == EVERY_OP
    opbridge.unpatch(model)
    assert ops_called(model) == set()


def patched(model):
    assert not opbridge.patch(model).left_alone
    return model


def shard_layers(model):
    return shard_fully(model, model.model.layers)


@scenario
def a_patched_model_under_ddp():
    assert_a_patched_model_trains_as_a_plain_one(
        lambda model: nn.parallel.DistributedDataParallel(patched(model))
    )


@scenario
def a_patched_model_under_fsdp():
    assert_a_patched_model_trains_as_a_plain_one(lambda model: shard_layers(patched(model)))
    assert_a_patched_model_trains_as_a_plain_one(lambda model: patched(shard_layers(model)))


@scenario
def a_sharded_head():
    tensors = [leaf(4, 6), leaf(10, 6), torch.tensor([3, -100, 9, 0])]
    sharded = list(map(spread, tensors, [None, 0, None]))
    losses = [ops.linear_cross_entropy(*each) for each in (sharded, tensors)]
    actual = losses[0], *torch.autograd.grad(losses[0], sharded[:2])
    expected = losses[1], *torch.autograd.grad(losses[1], tensors[:2])
    torch.testing.assert_close(tuple(map(whole, actual)), expected)


@scenario
def adamw_sums_partial_gradients():
    x, weight = torch.randn(4, 3), leaf(3, 2)
    shared = spread(weight)
    for inputs, param in (x, weight), (spread(x, 0), shared):
        (inputs @ param).sum().backward()
        opbridge.optim.AdamW([param], lr=0.1, eps=1.0).step()
    torch.testing.assert_close(shared.to_local(), weight)


@scenario
def mistakes_raise():
    with pytest.raises(RuntimeError, match="must all be DTensors"):
        ops.rms_norm(spread(torch.ones(2, 3), 0), torch.ones(3))
    with pytest.raises(RuntimeError, match=r"'\.\.\.' differs"):
        ops.swiglu(spread(torch.ones(2, 3), 0), spread(torch.ones(1, 3)))


def main():
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    assert "torch.distributed.tensor" not in sys.modules, "it should not be imported for nothing"
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", f"file://{folder}/store", datetime.timedelta(seconds=120), 2, rank
    )
    for name, run in SCENARIOS.items():
        torch.manual_seed(0)
        try:
            run()
            outcome = "passed"
        except BaseException:
            outcome = traceback.format_exc()
        (folder / f"{name}.{rank}").write_text(outcome)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
