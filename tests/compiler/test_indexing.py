"""Ops that move data: what they fuse into, and what they do with indices that are wrong."""

import pytest
import torch
import torch.nn.functional as F

import opbridge
from support.compiler import compile_traced, steps, trace
from support.cuda_emulator import check_cuda_kernels, list_steps, needs_nvrtc

RANDOM = torch.Generator().manual_seed(0)
X, IDS = torch.randn(37, 70, generator=RANDOM), torch.randint(37, [37], generator=RANDOM)


def rotary(x, ids):
    angles = (ids[:, None] * x[0, :35]).repeat(1, 2)
    low, high = x.chunk(2, -1)
    return x * angles.cos() + torch.cat([-high, low], -1) * angles.sin()


def stencil(x, ids):
    padded = F.pad(x, (1, 1, 1, 1))
    return padded[2:, 1:-1] + padded[:-2, 1:-1] + padded[1:-1, 2:] + padded[1:-1, :-2] - 4 * x


KERNELS = {
    "rotary": (rotary, 1),
    "a stencil": (stencil, 1),
    "rolls": (lambda x, ids: x.roll(1, 0) + x.roll(-9, 1).flip(0), 1),
    "a slice of a result": (lambda x, ids: (x.exp() + x)[3:, 1::2] * 2, 1),
    "embedding and norm": (lambda x, ids: F.layer_norm(F.embedding(ids, x) + x, [70]), 1),
    "a masked softmax": (lambda x, ids: (x + torch.ones_like(x).triu(2) * -9).softmax(1), 1),
    "group norm": (lambda x, ids: F.group_norm(x[1:].view(3, 12, 7, 10), 4, x[0, :12]).relu_(), 2),
    "resizing": (lambda x, ids: F.interpolate(x.neg()[None, None], scale_factor=(2, 3)) + 1, 1),
    "a sum down joined columns": (lambda x, ids: torch.cat([x, x[:, :3].tril()], 1).sum(0), 1),
    "a softmax of joined rows": (lambda x, ids: torch.cat([x[:, 1:], x[:, :5]], 1).softmax(1), 1),
}


@pytest.mark.parametrize("name", KERNELS)
def test_they_fuse_with_their_neighbours(name, device):
    function, most = KERNELS[name]
    inputs = X.to(device), IDS.to(device)
    net = opbridge.compile(function, inputs)
    assert len(steps(net)) <= most, net.explain()
    assert "aten::" not in net.explain()
    torch.testing.assert_close(net(*inputs), function(*inputs), rtol=1e-4, atol=1e-4)


def test_a_gathered_loss_stores_no_log_probabilities():
    net = opbridge.compile(F.cross_entropy, (X, IDS))
    torch.testing.assert_close(net(X, IDS), F.cross_entropy(X, IDS))
    assert "[37, 70]" not in net.explain()


def written(write):
    return lambda x, ids: write(x.clone(), ids)


LOOKUPS = {
    "embedding": (lambda x, ids: F.embedding(ids, x), False),
    "only a part of an embedding": (lambda x, ids: F.embedding(ids, x)[:1] + 1, False),
    "gather": (lambda x, ids: x.gather(0, ids[None]), False),
    "index": (lambda x, ids: x[ids].sum(), True),
    "index along rows": (lambda x, ids: x.t()[:, ids], True),
    "index_select": (lambda x, ids: x.index_select(0, ids), False),
    "index_copy_": (written(lambda x, ids: x.index_copy_(0, ids, x[:1].expand(37, 70) * 2)), False),
    "index_put_": (written(lambda x, ids: x.index_put_([ids], x[0] * 2)), True),
}


def with_last(index):
    return torch.cat([IDS[:-1], torch.tensor([index])])


@pytest.mark.parametrize("name", LOOKUPS)
def test_an_index_out_of_range_raises_as_in_pytorch(name):
    function, wraps = LOOKUPS[name]
    net = opbridge.compile(function, (X, IDS))
    assert "aten::" not in net.explain()
    for index in [37, -38, 2**62, -(2**63), *[-1] * (not wraps)]:
        with pytest.raises((IndexError, RuntimeError)) as wanted:
            function(X, with_last(index))
        with pytest.raises(wanted.type, match=f"{index} is out of bounds for an axis of length 37"):
            net(X, with_last(index))
    ids = with_last(-37 if wraps else 36)
    torch.testing.assert_close(net(X, ids), function(X, ids), rtol=1e-4, atol=1e-4)


@needs_nvrtc
@pytest.mark.parametrize("name", ["embedding", "index along rows", "index_put_"])
def test_on_a_gpu_it_trips_an_assertion(name):
    traced = trace(torch.func.functionalize(LOOKUPS[name][0]), X, IDS)
    with pytest.raises(RuntimeError, match="fails the assertion `index_is_in_range`"):
        check_cuda_kernels(traced, (X, IDS), lambda *_: None, instead=(X, with_last(2**40)))


def test_the_last_of_repeated_indices_wins():
    def function(x, ids):
        return torch.zeros(3, 64).index_put_([ids], x)

    x, ids = torch.randn(9000, 64), torch.arange(9000) % 3
    assert torch.equal(opbridge.compile(function, (x, ids))(x, ids), x[-3:])


def test_sizes_may_vary():
    def function(x, ids):
        joined = torch.cat([x, -x[:, :1], x.flip(1)], 1).roll(2, 1)
        return F.pad(joined, (1, 2), mode="replicate")[ids].tril() + torch.arange(len(ids))[:, None]

    rows, columns = torch.export.Dim("rows"), torch.export.Dim("columns", min=1)
    net = opbridge.compile(function, (X, IDS), [{1: columns}, {0: rows}])
    assert "aten::" not in net.explain()
    for width, count in [(1, 1), (2, 0), (7, 3), (8, 16), (33, 2)]:
        inputs = X[:, :width], IDS[:count]
        torch.testing.assert_close(net(*inputs), function(*inputs))


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_resizing_picks_the_positions_that_pytorch_does(mode):
    def function(x):
        parts = (x[None, None, :length] for length in (1, 3, 7, 14, 41))
        return [F.interpolate(part, size, mode=mode) for part in parts for size in (2, 21, 46, 82)]

    assert all(map(torch.equal, opbridge.compile(function, X[0])(X[0]), function(X[0])))


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64])
def test_integer_division_at_its_corners(dtype):
    def function(a, b):
        return a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), a**b, a // -3, a**5

    limits = torch.iinfo(dtype)
    a = torch.tensor([limits.min + 1, -7, -6, -1, 0, 1, 2, 7, limits.max], dtype=dtype)[:, None]
    b = torch.tensor([-7, -2, -1, 1, 2, 3, 70], dtype=dtype)
    net = opbridge.compile(function, (a, b))
    assert "aten::" not in net.explain()
    torch.testing.assert_close(net(a, b), function(a, b))
    assert net(a - 1, b)[0][0, 2] == limits.min
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        net(a, b - 70)


def test_angles_stay_accurate_when_they_are_large():
    x = torch.cat([torch.logspace(-3, 37, 4001), torch.arange(1, 4000) * 1e3 * torch.pi])
    got = compile_traced(trace(lambda x: (x.sin(), x.cos()), x))(x)
    wanted = x.double().sin().float(), x.double().cos().float()
    torch.testing.assert_close(got, wanted, rtol=1.2e-7, atol=0)


@torch.no_grad()
def test_bert_has_no_aten_step():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
    model = transformers.BertModel(
        transformers.BertConfig(vocab_size=99, num_hidden_layers=1, **sizes)
    ).eval()
    inputs = {"input_ids": IDS[:36].view(2, 18), "attention_mask": (X[:2, :18] > -1).long()}
    net = opbridge.compile(model, inputs)
    torch.testing.assert_close(net(**inputs)[0], model(**inputs)[0], rtol=1e-4, atol=1e-4)
    if torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        assert "aten::" not in net.explain()


def rms_norm_backward(x, grad, weight, scale):
    y, scaled = x * scale, grad * weight
    return (grad * y).sum([0, 1]), scale * (scaled - y * (scaled * y).mean(-1, keepdim=True))


def layer_norm_backward(x, grad, weight, _):
    leaves = [each.detach().requires_grad_() for each in (x, weight, weight)]
    return torch.autograd.grad(F.layer_norm(leaves[0], [70], *leaves[1:]), leaves, grad)


each_norm = pytest.mark.parametrize(
    ("run", "sums"), [(rms_norm_backward, 1), (layer_norm_backward, 2)]
)


def norm_inputs():
    return [*torch.randn(2, 3, 111, 70), torch.randn(70), torch.rand(3, 111, 1)]


@pytest.mark.parametrize("symbolic", [False, True])
@each_norm
def test_a_norms_backward_reads_each_tensor_once(run, sums, symbolic):
    inputs = norm_inputs()
    net = compile_traced(trace(run, *inputs, symbolic=symbolic))
    torch.testing.assert_close(net(*inputs), run(*inputs), rtol=1e-4, atol=1e-4)
    _, *totals = steps(net)
    assert totals == ["reduction: sum"] * sums


@needs_nvrtc
@each_norm
def test_it_does_on_a_gpu_too(run, sums):
    def compare(got, wanted, name):
        torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)

    inputs = norm_inputs()
    _, *totals = check_cuda_kernels(trace(run, *inputs), inputs, compare)
    assert [kernel["name"] for kernel in totals] == ["fused_sum"] * sums


@needs_nvrtc
def test_a_gpus_blocks_follow_the_sizes_of_each_plan():
    def threads(*shape):
        x = torch.randn(shape)
        traced = trace(lambda x: x.softmax(1), x, symbolic=True)
        (kernel,) = check_cuda_kernels(
            traced, [x], lambda a, b, _: torch.testing.assert_close(a, b)
        )
        return kernel["symbol"], kernel["grids"][0][2:]

    (short, few), (long, many) = threads(50, 8), threads(3, 4000)
    assert (short, few, many) == (long, [2, 64], [512, 1])


@needs_nvrtc
def test_on_a_gpu_no_thread_adds_up_a_long_column():
    with torch._subclasses.FakeTensorMode():
        traced = trace(lambda x: x.sum(0), torch.empty(1 << 20, 1 << 15))
    listing, *_ = list_steps(traced.graph, lambda node: node.meta["val"].shape)
    (_, shares, _, team), _ = listing["steps"][0]["grids"]
    assert (1 << 20) / (shares * team) <= 128
