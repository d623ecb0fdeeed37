"""Sizes that vary: those computed from others, and lengths of 0 and 1."""

import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import opbridge
from support import ROOT, run_python

ROWS, BOTH = [{0: Dim.DYNAMIC}], [{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}]


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def counting(*shape):
    return torch.arange(float(math.prod(shape))).view(shape) ** 2


def test_a_size_that_is_at_least_one():
    def function(x):
        n = max(1, x.shape[1] // 4)
        return x.topk(n).values + 1, x[:, n:] * 2, x[:, ::n] * 3

    torch.compiler.reset()
    compiled = torch.compile(function, backend="opbridge", dynamic=True)
    for width in (12, 9, 7, 3):
        assert_close(compiled(counting(5, width)), function(counting(5, width)))


def test_sizes_that_are_scaled_round_as_in_python():
    def function(x):
        n = x.shape[0]
        scaled = F.interpolate(x[None, None], scale_factor=0.7)
        return scaled, x.new_ones(math.ceil(n * 0.6)), x.new_ones(math.ceil(n / 3) + abs(n - 30))

    net = opbridge.compile(function, counting(20), ROWS)
    assert isinstance(net, opbridge.GraphModule)
    outer = torch.compile(lambda x: net(x), backend="aot_eager", fullgraph=True, dynamic=True)
    for length in (10, 35, 90, 91):  # 90 * 0.7 is a little under 63.
        wanted = function(counting(length))
        assert_close((net(counting(length)), outer(counting(length))), (wanted, wanted))


def test_an_example_whose_free_axis_has_length_one():
    net = opbridge.compile(lambda x: x.tile(2, 3), counting(1, 4), [{0: Dim.AUTO, 1: Dim.AUTO}])
    assert_close(net(counting(1, 6)), counting(1, 6).tile(2, 3))


def test_a_filter_whose_length_varies():
    def function(x, taps):
        return F.conv1d(x[None], taps[None, None], padding="same", dilation=2)

    net = opbridge.compile(function, (counting(9), counting(3)), [{0: Dim.AUTO(min=2)}] * 2)
    assert_close(net(counting(20), counting(5)), function(counting(20), counting(5)))


def test_short_axes_follow_the_models_code():
    def function(x):
        centred = x - x.mean(0) if x.shape[0] > 1 else x
        return centred, x[:, -2:] * 2, x[:2] + 1, x.squeeze() * 1, x.var(0), x.sum(1)

    net = opbridge.compile(function, counting(4, 5), BOTH)
    for shape in [(1, 5), (4, 1), (1, 1), (0, 5), (3, 0), (0, 1), (1, 0), (6, 7)]:
        assert_close(net(counting(*shape)), function(counting(*shape)), equal_nan=True)


def test_a_length_that_the_model_refuses_is_refused_with_its_reason():
    net = opbridge.compile(lambda x: x[1].amax(0) + x.amax(0), counting(4, 3), ROWS)
    with pytest.raises(RuntimeError, match=r"other sizes than x.shape\[0\] == 1.*out of bounds"):
        net(counting(1, 3))
    with pytest.raises(RuntimeError, match=r"other sizes than x.shape\[0\] == 0"):
        net(counting(0, 3))


@pytest.mark.parametrize(
    ("dim", "traces"), [(Dim("n"), 3), (Dim("n", min=1), 2), (Dim.AUTO(min=2), 1)]
)
def test_a_least_length_is_enforced_and_saves_traces(dim, traces):
    calls = []
    net = opbridge.compile(lambda x: calls.append(1) or x + 1, counting(4), [{0: dim}])
    assert len(calls) == traces
    assert_close(net(counting(2)), counting(2) + 1)
    for length in range(3 - traces):
        with pytest.raises(RuntimeError, match=r"traced for x.shape\[0\] >= 2"):
            net(counting(length))


def test_a_transformer_serves_batch_one_from_the_same_graph():
    model = nn.TransformerEncoderLayer(16, 2, 24, batch_first=True).eval()
    shapes = [{0: Dim("batch", min=1), 1: Dim("length", min=1)}]
    net = opbridge.compile(model, torch.randn(3, 5, 16), shapes, freeze=True)
    for shape in [(4, 6), (1, 6), (4, 1), (1, 1)]:
        x = torch.randn(*shape, 16)
        assert_close(net(x), model(x))
    assert b"compiled/alternative" not in pickle.dumps(net)


def test_attention_with_no_query():
    def function(x):
        return F.scaled_dot_product_attention(x, x, x)

    def direct(x):
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(x, x, x)[0]

    x, length = torch.ones(1, 2, 4, 8).half(), [{2: Dim.AUTO}]
    assert opbridge.compile(function, x, length)(x[:, :, :0]).shape == (1, 2, 0, 8)
    with pytest.raises(RuntimeError, match="its query is empty"):
        opbridge.compile(direct, x, length)(x[:, :, :0])


def test_a_branch_inside_a_short_case_is_checked():
    def function(x):
        return -x if x.shape[0] == 1 and x.shape[1] > 9 else x + 0

    net = opbridge.compile(function, counting(3, 4), BOTH)
    assert_close(net(counting(1, 9)), counting(1, 9))
    with pytest.raises(RuntimeError, match="traced for"):
        net(counting(1, 10))


def test_inputs_that_are_unrelated_may_all_have_one_row():
    inputs = [counting(3, 2) for _ in range(5)]
    net = opbridge.compile(lambda xs: [x + 1 for x in xs], (inputs,), [ROWS * 5])
    assert_close(net([counting(1, 2)] * 5), [counting(1, 2) + 1] * 5)


def test_a_length_from_the_data_is_not_squeezed_unnoticed():
    net = opbridge.compile(lambda x: (x > 0).nonzero().squeeze() * 2, torch.ones(3))
    assert net(torch.tensor([1.0, 0, 1])).tolist() == [0, 4]
    with pytest.raises(RuntimeError, match="squeezes an axis whose length depends on the data"):
        net(torch.tensor([0.0, 0, 1]))
    net = opbridge.compile(lambda x: (x > 0).nonzero().squeeze(1) * 2, torch.ones(3))
    assert net(torch.tensor([0.0, 0, 1])).tolist() == [4]


def test_short_axes_where_pytorch_runs_a_part():
    def function(x):
        return x[x > 3].sum() + x[:2].squeeze(0), x.shape[0]

    net = opbridge.compile(function, counting(4, 3), ROWS)
    for rows in (5, 1, 0):
        assert_close(net(counting(rows, 3)), function(counting(rows, 3)))


@pytest.mark.parametrize("freeze", [False, True])
def test_a_closure_serves_batch_one_from_the_same_graph(freeze):
    layer = nn.Linear(3, 2)
    net = opbridge.compile(lambda x: layer(x), counting(4, 3), ROWS, freeze)
    assert_close(net(counting(1, 3)), layer(counting(1, 3)))
    assert b"compiled/alternative" not in pickle.dumps(net)


class Squeezed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(600, 600)  # Large enough to stay in its file.

    def forward(self, x):
        return self.layer(x).squeeze(0).softmax(0)


def test_short_cases_are_saved_with_their_code(tmp_path):
    model, x = Squeezed(), torch.randn(1, 600)
    opbridge.compile(model, torch.randn(3, 600), ROWS, freeze=True).save(tmp_path / "net.opb")
    torch.save((x, model(x)), tmp_path / "case.pt")
    code = """
        import opbridge, torch
        net, (x, wanted) = opbridge.load_graph("net.opb"), torch.load("case.pt")
        torch.testing.assert_close(net(x), wanted)
        assert "2 steps, 2 fused" in net.explain()
        assert net(x.to("meta")).shape == wanted.shape
    """
    run_python(code, cwd=tmp_path, CXX="/nowhere/c++", OPBRIDGE_CACHE_DIR=tmp_path / "cache")


def stored_function(x):
    return x[-1, -2:].sum(), x[:2] * 2


@pytest.mark.parametrize("version", [1, 2])
def test_stored_slices_never_read_their_neighbours(version):
    net = opbridge.load_graph(ROOT / f"tests/compiler/data/slices_version_{version}.opb")
    assert_close(net(counting(3, 4)), stored_function(counting(3, 4)))
    for x in counting(3, 1), counting(1, 4):
        if version == 1:
            with pytest.raises(RuntimeError, match="a slice would reach past its tensor"):
                net(x)
        else:
            assert_close(net(x), stored_function(x))
