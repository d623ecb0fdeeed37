"""What the passes make of a graph: its structure first, then its values."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import opbridge
from support.compiler import arena, compile_traced, explain, steps, trace


def compiled(function, *inputs):
    net = compile_traced(trace(torch.func.functionalize(trace(function, *inputs)), *inputs))
    torch.testing.assert_close(net(*inputs), function(*inputs), rtol=1e-4, atol=1e-4)
    return net


def patterns(net):
    return [step.partition(": ")[0] for step in steps(net)]


X, ROW = torch.randn(37, 70, generator=torch.Generator().manual_seed(0)), torch.linspace(0, 1, 70)

STRUCTURES = {
    "a chain": (lambda x, w: (x.sigmoid() * x).tanh() + 1, ["elementwise"]),
    "a broadcast": (lambda x, w: (x * w).relu() + x[:, :1], ["broadcast"]),
    "a transpose between ops": (lambda x, w: (x.exp().t() + 1).t() * x, ["elementwise"]),
    "slices": (lambda x, w: x[1:, ::2] * x[:-1, 1::2], ["broadcast"]),
    "softmax": (lambda x, w: (x * w).softmax(-1), ["reduction"]),
    "softmax down the columns": (lambda x, w: x.softmax(0), ["reduction"]),
    "layer norm": (lambda x, w: F.layer_norm(x + 1, [70], w, w), ["reduction"]),
    "RMSNorm": (lambda x, w: F.rms_norm(x, [70], w), ["reduction"]),
    "an epilogue": (lambda x, w: x.square().sum(1).sqrt() + 1, ["reduction"]),
    "crossed reductions": (lambda x, w: x.softmax(0).softmax(1), ["reduction"] * 2),
    "two readers": (lambda x, w: (x.sum(1), x.amax(1), x + 1), ["reduction"]),
    "a fill": (lambda x, w: torch.where(x > 0, x, torch.full_like(x, 3)), ["elementwise"]),
    "a small operand": (lambda x, w: x * w.exp(), ["elementwise", "broadcast"]),
    "a small matmul": (lambda x, w: F.linear(x[:2], x, w[:37]).tanh(), ["matmul"]),
    "an opaque op": (
        lambda x, w: x.exp().cumsum(0) + 1,
        ["elementwise", "aten::cumsum", "elementwise"],
    ),
    "its own transpose": (lambda x, w: (y := x[:, :37].exp()) + y.t(), ["broadcast"] * 2),
}


@pytest.mark.parametrize("name", STRUCTURES)
def test_fusion(name):
    function, wanted = STRUCTURES[name]
    assert patterns(compiled(function, X, ROW)) == wanted


def test_a_value_that_several_groups_read_is_stored_once():
    def function(x):
        shared = x.exp()
        return shared.sum(0), shared.sum(1)

    assert steps(compiled(function, X[:9])) == ["reduction: exp, sum", "reduction: sum"]


def test_fusion_makes_no_cycle_through_an_opaque_op():
    def function(x):
        early = x.tanh()
        return early * early.cumsum(1)

    assert steps(compiled(function, X)) == ["elementwise: tanh", "aten::cumsum", "elementwise: mul"]


def test_repeats_and_dead_code_go():
    def function(x):
        x.cumprod(0)
        return x.cumsum(0).t() + x.cumsum(0).t()

    assert steps(compiled(function, X)) == ["aten::cumsum", "elementwise: add"]


def test_random_ops_are_neither_merged_nor_folded():
    net = compile_traced(trace(lambda x: torch.rand(70) - torch.rand(70) + x, ROW))
    torch.manual_seed(1)
    wanted = [torch.rand(70) - torch.rand(70) + ROW for _ in range(2)]
    torch.manual_seed(1)
    torch.testing.assert_close([net(ROW), net(ROW)], wanted)


def test_constants_are_folded():
    net = compiled(lambda x: x + torch.full((37, 70), -9.0).triu(1) * torch.arange(70).sin(), X)
    assert steps(net) == ["elementwise: add"]


def test_frozen_weights_are_folded_and_live_ones_are_not():
    model = nn.utils.parametrizations.weight_norm(nn.Linear(70, 8))
    assert patterns(opbridge.compile(model, X[:1], freeze=True)) == ["matmul"]
    assert len(steps(opbridge.compile(model, X[:1]))) > 1


def test_an_elementwise_kernel_is_one_flat_loop(tmp_path, monkeypatch):
    monkeypatch.setenv("OPBRIDGE_CACHE_DIR", str(tmp_path))
    compiled(lambda x: x.exp() + x, torch.randn(3, 5, 7, 9).permute(2, 0, 3, 1))
    (source,) = (tmp_path / "sources").iterdir()
    assert "i0" in source.read_text()
    assert "i1" not in source.read_text()


def chain_of_sums(x):
    """Kernels that cannot fuse, each of which reads the last one's result for the last time."""
    for axis in [0, 1, 0, 1, 0, 1]:
        x = x - x.amax(axis, keepdim=True) * 0.5
    return x


def test_a_kernel_overwrites_an_operand_that_dies(monkeypatch):
    size = -(-X.nbytes // 64) * 64
    assert arena(compiled(chain_of_sums, X)) == (size, size)
    monkeypatch.setenv("OPBRIDGE_SKIP_PASSES", "plan_memory")
    assert arena(compiled(chain_of_sums, X))[0] == 5 * size


def test_a_view_keeps_its_base_alive():
    def function(x):
        view = x.softmax(1).view(70, 37)
        return chain_of_sums(x).reshape(70, 37).flip(0) + view

    assert arena(compiled(function, X))[0] >= 2 * X.nbytes


def test_an_operand_that_is_read_in_another_order_is_not_overwritten():
    compiled(lambda x: ((y := x.softmax(0)) + y.t()).cumsum(0), torch.randn(70, 70))


def test_explain_says_why_an_op_was_not_fused():
    x, y = torch.arange(6), torch.ones(2, 2)
    text = explain(
        compiled(
            lambda x, y: (x.cumsum(0), x.floor(), torch.addmm(y, y, y, beta=2), (x * 1j).neg()),
            x,
            y,
        )
    )
    for reason in ["not in the op table", "no formula for int64", "'beta'", "complex64"]:
        assert reason in text


def test_each_pass_is_dumped_on_request(tmp_path, monkeypatch):
    monkeypatch.setenv("OPBRIDGE_DUMP_DIR", str(tmp_path))
    compiled(lambda x: x.exp() + 1, X)
    dumps = {path.stem.rpartition("-")[2]: path.read_text() for path in sorted(tmp_path.iterdir())}
    assert {"import", "fold_constants", "dead_code", "fuse", "explain"} <= dumps.keys()
    assert "aten::exp" in dumps["import"]
    assert "fused elementwise: exp, add" in dumps["fuse"]


def test_an_unknown_pass_is_refused(monkeypatch):
    monkeypatch.setenv("OPBRIDGE_SKIP_PASSES", "fusion")
    with pytest.raises(RuntimeError, match=r"no pass 'fusion'.*fuse"):
        compiled(torch.exp, X)


def test_results_do_not_depend_on_the_number_of_threads():
    x = torch.randn(700, 901)
    net = compiled(lambda x: (x.mean(), x.mean(0), x.softmax(1)), x)
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        alone = net(x)
        torch.set_num_threads(3)
        assert all(map(torch.equal, net(x), alone))
    finally:
        torch.set_num_threads(threads)


def test_indices_have_64_bits():
    # Only the pages that are touched take memory.
    x = torch.empty(2**31 + 64, dtype=torch.uint8).as_strided([2, 8], [2**31 + 8, 1])
    x.copy_(torch.arange(16).view(2, 8))
    compiled(lambda x: (x + 1, x.sum(0), x[1] * 2), x)
