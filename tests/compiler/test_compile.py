"""opbridge.compile: what it takes, what it returns, and whose weights it reads."""

import collections
import copy
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import opbridge
from support.compiler import steps


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def mlp():
    return nn.Sequential(nn.Linear(8, 20), nn.LayerNorm(20), nn.GELU(), nn.Linear(20, 3))


def test_weights_are_live():
    model, x = mlp(), torch.randn(2, 8)
    net = opbridge.compile(model, (x,))

    def step():
        with torch.enable_grad():
            model(x).sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()

    for change in [
        step,
        lambda: model.load_state_dict(mlp().state_dict()),
        lambda: model.load_state_dict(mlp().state_dict(), assign=True),
        lambda: net.load_state_dict(mlp().state_dict(), assign=True),
        lambda: model[0].weight.data.mul_(-1),
        lambda: setattr(model[3].weight, "data", torch.randn(20, 3).t()),
    ]:
        before = net(x)
        change()
        torch.testing.assert_close(net(x), model(x))
        assert not torch.equal(net(x), before)


def test_captured_tensors_are_live():
    model, shift, x = mlp(), torch.zeros(3), torch.randn(2, 8)

    def function(x):
        return model(x) + shift + torch.tensor([1.0, 2.0, 3.0]).cumsum(0)

    net = opbridge.compile(function, x)
    model.load_state_dict(mlp().state_dict())
    shift += 1
    torch.testing.assert_close(net(x), function(x))
    assert "aten::cumsum" not in steps(net)
    assert not net.state_dict()


def test_a_built_in_function():
    x = torch.randn(3)
    with torch.inference_mode():
        torch.testing.assert_close(opbridge.compile(torch.tanh, x)(x), x.tanh())


def test_frozen_weights_are_a_snapshot():
    model, x = mlp(), torch.randn(2, 8)
    net, wanted = opbridge.compile(model, x, freeze=True), model(x)
    model[0].weight.data.zero_()
    torch.testing.assert_close(net(x), wanted)
    assert not net.state_dict()


def test_a_deep_copy_has_its_own_weights():
    model, x = mlp(), torch.randn(2, 8)
    net, wanted = opbridge.compile(model, x), model(x)
    twin = copy.deepcopy(net)
    for weight in twin.parameters():
        weight.zero_()
    torch.testing.assert_close(net(x), wanted)
    assert not twin(x).any()


def test_scalar_parameters():
    class Product(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Parameter(torch.tensor(3.0)), nn.Parameter(torch.tensor(4.0))

        def forward(self, x):
            return self.a * self.b

    x = torch.zeros(2)
    for net in [opbridge.compile(Product(), x, freeze=freeze) for freeze in (False, True)]:
        assert net(x).item() == 12
    assert torch.compile(Product(), backend="opbridge")(x).item() == 12


def test_outputs_are_fresh():
    def function(x):
        y = x + 1
        return x, x.view(3, 2), y, y, y[1:]

    net = opbridge.compile(function, torch.zeros(6))
    inputs = [torch.zeros(6), torch.full([6], 10.0)]
    results = [net(x) for x in inputs]
    torch.testing.assert_close(results, [function(x) for x in inputs])
    assert len({y.data_ptr() for y in [*inputs, *results[0], *results[1]]}) == 12


def test_threads_get_their_own_answers():
    model = mlp()
    net = opbridge.compile(model, torch.randn(4, 8), dynamic_shapes=[{0: Dim.DYNAMIC}])
    failures = []

    def work(number):
        with torch.no_grad():
            for rows in range(1, 80):
                x = torch.full((rows, 8), float(number))
                if not torch.allclose(net(x), model(x), atol=1e-5):
                    failures.append((number, rows))

    threads = [threading.Thread(target=work, args=[number]) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not failures


def test_inputs_of_any_layout():
    net = opbridge.compile(lambda x: x.softmax(1) + x, torch.randn(5, 6))
    for x in [torch.randn(6, 5).t(), torch.randn(31)[1:].view(5, 6), torch.randn(6).expand(5, 6)]:
        torch.testing.assert_close(net(x), x.softmax(1) + x)


def test_shapes_that_vary():
    def function(x, y):
        halves = x.view(x.shape[0], 2, -1).sum(1) / x.shape[0]
        return torch.cat([halves, y]).softmax(-1).t()

    half, batch = Dim("half", max=500), Dim("batch")
    shapes = {"x": {0: batch, 1: 2 * half}, "y": {0: Dim("other"), 1: half}}
    net = opbridge.compile(function, (torch.randn(3, 8), torch.randn(5, 4)), shapes)
    for rows, others, width in [(3, 5, 4), (1, 1, 2), (40, 2, 333), (2, 0, 17)]:
        x, y = torch.randn(rows, 2 * width), torch.randn(others, width)
        torch.testing.assert_close(net(x, y), function(x, y))
    with pytest.raises(RuntimeError, match=r"input 'x' has shape \[3, 9\].*must be \[3, 8\]"):
        net(torch.randn(3, 9), torch.randn(5, 4))
    with pytest.raises(RuntimeError, match=r"traced for .*y.shape\[1\] <= "):
        net(torch.randn(3, 1002), torch.randn(5, 501))


def test_a_branch_on_a_size_is_checked():
    def function(x):
        return x + 1 if x.shape[0] % 3 else x - 1

    net = opbridge.compile(function, torch.zeros(4), [{0: Dim.AUTO}])
    assert net(torch.zeros(5)).eq(1).all()
    with pytest.raises(RuntimeError, match=r"traced for .*x.shape\[0\]"):
        net(torch.zeros(6))


def test_wrong_inputs_are_named():
    net = opbridge.compile(mlp(), torch.randn(2, 8))
    with pytest.raises(RuntimeError, match=r"Sequential: input 'input' is float32\[3, 8\]"):
        net(torch.randn(3, 8))
    with pytest.raises(RuntimeError, match="'input' is int32"):
        net(torch.ones(2, 8, dtype=torch.int32))
    with pytest.raises(TypeError, match="no input 'data'"):
        net(data=torch.randn(2, 8))


Pair = collections.namedtuple("Pair", "first rest")


def structured(x, state, scale=2, *, bias):
    return Pair(x * scale + bias, {"h": state["h"][0] + state["c"], "none": None, "n": 3})


def test_arguments_and_results_keep_their_structure():
    x, state = torch.randn(3), {"h": [torch.randn(3)], "c": torch.randn(3)}
    net = opbridge.compile(structured, {"x": x, "state": state, "scale": 3, "bias": x + 1})
    got = net(x, dict(reversed(state.items())), bias=x - 1, scale=3)
    torch.testing.assert_close(got, structured(x, state, 3, bias=x - 1))
    assert isinstance(got, Pair)
    with pytest.raises(ValueError, match=r"'scale' is 4.*constant 3"):
        net(x, state, 4, bias=x)
    with pytest.raises(TypeError, match="'state' has the parts"):
        net(x, {"c": x}, 3, bias=x)
    with pytest.raises(TypeError, match="compiled for"):
        net(x, state, 3, x)


def test_writes_to_buffers_and_inputs():
    class Writer(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(4)

        def forward(self, x, total):
            total.add_(x.sum(0))
            return self.norm(x) + total

    model, twin = Writer(), Writer()
    totals, x = [torch.zeros(4), torch.zeros(4)], torch.randn(6, 4)
    net = opbridge.compile(model, (x, totals[0]))
    for _ in range(2):
        torch.testing.assert_close(net(x, totals[0]), twin(x, totals[1]))
    torch.testing.assert_close((model.state_dict(), totals[0]), (twin.state_dict(), totals[1]))
    with pytest.raises(ValueError, match="shares memory"):
        net(x, x[0])


def test_other_ops_are_steps_of_the_same_graph():
    def function(x, index):
        values, order = torch.fft.rfft(x).abs().sort(-1)
        return F.conv1d(values[None], x[:2, :, None].expand(2, 3, 2)[:, :3]), order[index, 1:] // 2

    x, index = torch.randn(3, 3), torch.tensor([2, 0])
    net = opbridge.compile(function, (x, index))
    torch.testing.assert_close(net(x, index), function(x, index))
    assert {"aten::sort", "aten::_fft_r2c"} <= set(steps(net))
    with pytest.raises(IndexError, match="out of bounds"):
        net(x, index + 5)


def test_opbridge_ops_are_steps_even_if_they_write():
    def function(x, mean, variance):
        y = opbridge.ops.rms_norm(x.exp(), x[0])
        opbridge.ops.adamw_step_(y, x, mean, variance, 1, 0.1)
        return y * 2

    x, ours, theirs = torch.randn(3, 8), torch.rand(2, 3, 8), torch.empty(2, 3, 8)
    ours, theirs = [each.clone() for each in ours], [each.clone() for each in ours]
    net = opbridge.compile(function, (x, *ours))
    torch.testing.assert_close((net(x, *ours), ours), (function(x, *theirs), theirs))
    assert isinstance(net, opbridge.GraphModule)
    assert "opbridge_ops::adamw_step_" in steps(net)


def test_a_python_op_may_keep_its_operand():
    kept = []

    @torch.library.custom_op("compile_test::keep", mutates_args=())
    def keep(x: torch.Tensor) -> torch.Tensor:
        kept.append(x)
        return x + 1

    keep.register_fake(torch.empty_like)
    net = opbridge.compile(lambda x: keep(x * 2) * 3, torch.zeros(4))
    assert [net(torch.full([4], n))[0].item() for n in (1.0, 2.0)] == [9, 15]
    assert [x[0].item() for x in kept] == [2, 4]


def test_a_wrong_fake_kernel_raises():
    @torch.library.custom_op("compile_test::shorter", mutates_args=())
    def shorter(x: torch.Tensor) -> torch.Tensor:
        return x[1:].clone()

    shorter.register_fake(torch.empty_like)
    with pytest.raises(RuntimeError, match=r"compile_test::shorter: it returned Float\[3\]"):
        opbridge.compile(lambda x: shorter(x) + 1, torch.zeros(4))(torch.zeros(4))


def test_sizes_that_depend_on_data(tmp_path):
    class Chooser(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 4)

        def forward(self, x):
            y = self.layer(x).tanh()
            return y[y > 0].sum() * x.exp(), x.nonzero()

    model = Chooser()
    net = opbridge.compile(model, torch.randn(3, 4))
    model.layer.bias.add_(1)
    x = torch.randn(3, 4).relu()
    torch.testing.assert_close(net(x), model(x))
    assert "PyTorch runs nonzero: a size depends on the data" in net.explain()
    assert "fused matmul" in net.explain()
    with pytest.raises(RuntimeError, match=r"input 'x' is float32\[2, 4\]"):
        net(x[:2])
    with pytest.raises(RuntimeError, match="no profile of its own"):
        net.profile()
    with pytest.raises(RuntimeError, match="cannot be saved"):
        net.save(tmp_path / "net.opb")


def test_a_compiled_graph_inside_another_compiler():
    model, x = mlp(), torch.randn(5, 8)
    net = opbridge.compile(model, x, [{0: Dim.DYNAMIC}])
    outer = torch.compile(lambda x: net(x) + 1, backend="opbridge", fullgraph=True, dynamic=True)
    for rows in (5, 9):
        x = torch.randn(rows, 8)
        torch.testing.assert_close(outer(x), model(x) + 1)


def test_profile_finds_the_first_nan():
    net = opbridge.compile(lambda x: x.cumsum(0).log().cumsum(0), torch.ones(3))
    assert net.profile(-torch.ones(3)).first_nan.name == "fused_log"
