"""Frozen graphs with a precision: their results, their choices, and their bundles."""

import copy
import pickle
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import opbridge
from support import ROOT, run_python
from support.backends import composites, offloaded, with_statistics

ROWS = [{0: torch.export.Dim("rows", min=2)}]
PRECISIONS = ["bfloat16", "int8"]


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def narrow(model, x, precision, dynamic_shapes=None):
    return opbridge.compile(model, x, dynamic_shapes, freeze=True, precision=precision)


def error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def stated_error(net):
    return float(re.search(r"an error of (\S+) on the example", net.explain())[1])


def rounded(x):
    return x.bfloat16().float()


def mlp():
    return nn.Sequential(nn.Linear(257, 512), nn.GELU(), nn.Linear(512, 301)).eval()


class Mixed(nn.Module):
    """Has every kind of product, sibling layers, folded norms and a residual."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, 2), nn.BatchNorm2d(16), nn.ReLU())
        self.dense, self.depthwise = (nn.Conv2d(16, 16, 3, 1, 1, groups=n) for n in (1, 16))
        self.left, self.right = nn.Linear(16, 16), nn.Linear(16, 16, bias=False)
        self.encoder = nn.TransformerEncoderLayer(16, 2, 33, batch_first=True)

    def forward(self, x):
        x = self.stem(x)
        x = (x + self.depthwise(self.dense(x))).flatten(2).mT.contiguous()
        x = self.encoder(self.left(x) * self.right(x))
        return x @ x.mT


class Tied(nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.table = nn.Embedding(rows, 512)

    def forward(self, ids):
        return F.linear(self.table(ids).tanh(), self.table.weight)


def test_bfloat16_rounds_the_factors_and_nothing_else():
    first, _, second = model = mlp()
    x = torch.randn(9, 257)
    net = narrow(model, x, "bfloat16")
    hidden = F.gelu(F.linear(rounded(x), rounded(first.weight), first.bias))
    expected = F.linear(rounded(hidden), rounded(second.weight), second.bias)
    assert error(net(x), expected) < 1e-4 < 1e-3 < error(net(x), model(x))
    assert "-> bfloat16[9, 512]" in net.explain()


def test_int8_scales_each_channel_and_each_row_and_keeps_a_few_rows_as_floats():
    layer = nn.Linear(300, 40, bias=False)
    layer.weight *= torch.logspace(-6, 6, 40)[:, None]
    x = torch.randn(8, 300) * torch.logspace(-6, 6, 8)[:, None]
    net = narrow(layer, x, "int8", ROWS)
    assert composites(net) == ["dense.int8"]
    sizes = x.norm(dim=1)[:, None] * layer.weight.norm(dim=1) / 300**0.5
    assert ((net(x) - layer(x)).abs() / sizes).max() < 0.04

    steps = layer.weight.abs().amax(1, keepdim=True) / 127
    expected = F.linear(x[:2], (layer.weight / steps).round() * steps)
    assert ((net(x[:2]) - expected).abs() / sizes[:2]).max() < 1e-5


@pytest.mark.parametrize("precision", PRECISIONS)
def test_nan_and_infinity_reach_their_own_rows_only(precision):
    layer = nn.Linear(33, 20)
    layer.weight += layer.weight.sign() * 0.1
    x = torch.randn(7, 33)
    net = narrow(layer, x, precision)
    clean = net(x)
    x[1, 32], x[3, 0], x[4, 5] = torch.nan, torch.inf, -torch.inf
    bad = ~x.isfinite().all(1)
    torch.testing.assert_close(net(x)[bad], layer(x)[bad], equal_nan=True)
    assert torch.equal(net(x)[~bad], clean[~bad])


@pytest.mark.parametrize(
    ("precision", "skipped"),
    [("bfloat16", ""), ("int8", ""), ("bfloat16", "native"), ("int8", "offload")],
)
def test_every_kind_of_product_with_or_without_backends(precision, skipped, monkeypatch):
    monkeypatch.setenv("OPBRIDGE_SKIP_PASSES", skipped)
    model, x = with_statistics(Mixed()), torch.randn(2, 3, 13, 13)
    net = narrow(model, x, precision)
    assert 1e-4 < error(net(x), model(x)) < 0.02
    assert stated_error(net) == pytest.approx(error(net(x), model(x)), rel=0.06)
    text = net.explain()
    assert "stem.0 (convolution): bfloat16, error" in text
    assert "depthwise (convolution): float32, since it has groups" in text
    assert f"encoder.self_attn (dense): {precision}, error" in text
    assert any(name.startswith("native") for name in offloaded(net)) == (not skipped)


def test_a_layer_that_loses_too_much_stays_wider():
    class Layers(nn.Module):
        def __init__(self):
            super().__init__()
            self.plain, self.outlier, self.cancelling = (nn.Linear(64, 64) for _ in range(3))
            self.outlier.weight[:, 0] = 0
            self.cancelling.weight -= self.cancelling.weight.mean(1, keepdim=True)

        def forward(self, x):
            return (
                self.plain(x),
                self.outlier(F.pad(x[:, 1:], (1, 0), value=100)),
                self.cancelling(x + 100),
            )

    model, x = Layers(), torch.randn(16, 64)
    net = narrow(model, x, "int8")
    assert re.findall(r"(\w+) \(dense\): (\w+)", net.explain()) == [
        ("plain", "int8"),
        ("outlier", "bfloat16"),
        ("cancelling", "float32"),
    ]
    assert "int8 would lose" in net.explain()
    assert max(map(error, net(x), model(x))) < 0.02


@pytest.mark.parametrize("form", ["plain", "masked", "complex", "written"])
def test_layers_stay_wider_if_the_result_would_lose_too_much(form):
    layer, x = nn.Linear(64, 64), torch.randn(16, 64) + 100

    def centred(x, state):
        y = (y := layer(x)) - y.mean(0)
        if form == "masked":
            return y.masked_fill(torch.arange(64) == 3, -1e9)
        if form == "complex":
            return torch.complex(y, y)
        return state.copy_(y).new_ones(1) if form == "written" else y

    net = narrow(centred, (x, torch.zeros(16, 64)), "bfloat16")
    assert "for the results' sake" in net.explain()
    ours, eager = torch.zeros(2, 16, 64)
    torch.testing.assert_close((net(x, ours), ours), (centred(x, eager), eager), atol=1e-3, rtol=0)


def test_angles_that_a_matmul_makes_of_positions_stay_exact():
    rates, positions = torch.rand(1, 32, 1), torch.arange(16.0)[None, None]
    net = narrow(lambda at: (rates @ at).sin(), positions, "bfloat16")
    torch.testing.assert_close(net(positions + 4000), (rates @ (positions + 4000)).sin())


def test_weights_are_narrow_however_their_products_are_written(tmp_path):
    weights, cell = torch.randn(3, 256, 256), nn.RNNCell(256, 256)
    (left, by_vector, summed), experts = map(torch.clone, weights), torch.randn(2, 256, 128)

    def products(x):
        results = left @ x.t(), by_vector @ x[0], torch.einsum("bi,oi->bo", x, summed)
        return *results, x.view(2, 3, 256) @ experts, cell(x, cell(x))

    x = torch.randn(6, 256)
    net = narrow(products, x, "int8")
    assert max(map(error, net(x), products(x))) < 0.02
    assert net(x)[0].is_contiguous()
    net.save(tmp_path / "net.opb")
    assert (tmp_path / "net.opb").stat().st_size < 8 * 256 * 256


def test_a_bfloat16_model_takes_int8():
    model, x = mlp().bfloat16(), torch.randn(9, 257).bfloat16()
    net = narrow(model, x, "int8")
    assert composites(net) == ["dense_bias_gelu.int8", "dense_bias.int8"]
    assert net(x).dtype is torch.bfloat16
    assert error(net(x), model(x)) < 0.03


def test_measuring_leaves_state_and_the_random_generator_alone():
    class Counter(nn.Linear):
        def forward(self, x):
            self.total += super().forward(x).sum(0)
            return self.total + torch.rand(64)

    model, x = Counter(64, 64), torch.randn(8, 64)
    model.register_buffer("total", torch.zeros(64))
    state = torch.get_rng_state()
    net = narrow(model, x, "int8")
    assert torch.equal(state, torch.get_rng_state())
    assert not model.total.any()
    assert not net.total.any()
    assert stated_error(net) < 0.02


def test_alternative_graphs_share_the_choices_and_the_weights(tmp_path):
    model, x = mlp(), torch.randn(4, 257)
    net = narrow(lambda x: model(x.squeeze(0)), x, "int8", [{0: torch.export.Dim("rows")}])
    net.save(tmp_path / "net.opb")
    assert (tmp_path / "net.opb").stat().st_size < 1.3 * sum(map(torch.numel, model.parameters()))
    loaded = opbridge.load_graph(tmp_path / "net.opb")
    assert 1e-3 < error(loaded(x[:1]), model(x[0])) < 0.02
    assert loaded(x[:0]).shape == (0, 301)


@pytest.mark.parametrize(("precision", "size"), [("bfloat16", 2), ("int8", 1)])
def test_a_bundle_holds_a_tied_weight_once_and_narrow(precision, size, tmp_path):
    model, ids = Tied(9000), torch.randint(9000, (2, 3))
    net = narrow(model, ids, precision)
    net.save(tmp_path / "net.opb")
    assert (tmp_path / "net.opb").stat().st_size < 1.03 * size * 9000 * 512
    assert error(net(ids), model(ids)) < 0.02
    loaded = opbridge.load_graph(tmp_path / "net.opb")
    for other in (loaded, pickle.loads(pickle.dumps(loaded)), copy.deepcopy(net)):
        assert torch.equal(other(ids), net(ids))
        assert stated_error(other) == stated_error(net)


@pytest.mark.parametrize("level", ["1", "3"])
def test_bundles_give_the_same_results_on_older_processors(level, tmp_path):
    x = torch.randn(9, 257)
    nets = {precision: narrow(mlp(), x, precision) for precision in PRECISIONS}
    for precision, net in nets.items():
        net.save(tmp_path / precision)
    torch.save(x, tmp_path / "x")
    code = f"""
        import torch, opbridge
        nets = [opbridge.load_graph(name) for name in {PRECISIONS}]
        assert all(net.explain().count("offloaded native") == 2 for net in nets)
        torch.save([net(torch.load("x")) for net in nets], "results")
    """
    run_python(code, cwd=tmp_path, OPBRIDGE_MAX_CPU_LEVEL=level)
    for net, result in zip(nets.values(), torch.load(tmp_path / "results"), strict=True):
        assert error(result, net(x)) < stated_error(net) / 20


def test_a_stored_bundle_with_narrow_weights():
    """It is never made again. Its int8 layer sums, and its bfloat16 convolution doubles."""
    net = opbridge.load_graph(ROOT / "tests/compiler/data/narrow_version_4.opb")
    sums, doubled = net(torch.tensor([[1.0, 2, 3, 4]]), torch.full((1, 2, 3), 1 + 2**-12))
    torch.testing.assert_close(sums, torch.tensor([[10.0, -10]]))
    assert doubled.tolist() == [[[2, 2, 2]]]
    assert "(dense): int8" in net.explain()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"freeze": True, "precision": "int4"}, "no precision 'int4'"),
        ({"freeze": True, "precision": torch.bfloat16}, "no precision torch.bfloat16"),
        ({"precision": "int8"}, "the weights are live"),
        ({"freeze": True, "precision": "int8"}, "runs node 'nonzero' in PyTorch"),
    ],
)
def test_a_precision_that_cannot_be_had_raises_and_names_the_choices(options, cause):
    with pytest.raises(ValueError, match=f"{cause}.*'float32'.*'bfloat16' and 'int8'"):
        opbridge.compile(lambda x: x.nonzero(), torch.ones(3), **options)


def test_a_gpu_takes_no_precision(device):
    model, x = mlp().to(device), torch.randn(3, 257, device=device)
    if device == "cpu":
        assert error(narrow(model, x, "float32")(x), model(x)) < 1e-5
        return
    with pytest.raises(ValueError, match="runs on cuda"):
        narrow(model, x, "bfloat16")
