"""A graph follows a change to its model, or refuses to run."""

import copy
import itertools
import pickle
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import opbridge
from support.holders import Holder, dense


@pytest.fixture(autouse=True)
def _no_grad():
    torch.compiler.reset()
    with torch.no_grad():
        yield


@pytest.mark.parametrize(
    ("layer", "how"),
    [*itertools.product(["dropout", "norm"], ["live", "frozen"]), ("dropout", "closure")],
)
def test_eval_after_a_compile_in_training_mode(layer, how):
    model = nn.Sequential(nn.Dropout() if layer == "dropout" else nn.BatchNorm1d(3))
    subject = (lambda x: model(x)) if how == "closure" else model
    net = opbridge.compile(subject, dense(), freeze=how == "frozen")
    for graph, switched in [(net, net), (net, model), [pickle.loads(pickle.dumps(net))] * 2]:
        graph(dense())
        switched.eval()
        with pytest.raises(RuntimeError, match=r"compiled in training mode, and eval\(\)"):
            graph(dense())
        switched.train()


def test_eval_is_free_where_it_changes_nothing():
    model = nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.0))
    net = opbridge.compile(model, dense())
    assert_close(net.eval()(dense()), model.eval()(dense()))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.__setitem__(1, nn.Tanh()),
        lambda model: model.append(nn.Tanh()),
        lambda model: setattr(model[0], "shift", torch.ones(3)),
        lambda model: setattr(model[0], "absent", torch.ones(3)),
        lambda model: setattr(model[0].helper, "scales", [torch.zeros(3)]),
        lambda model: model[0].helper.scales.insert(0, torch.zeros(3)),
        lambda model: model[0].helper.scales.__setitem__(0, torch.zeros(3)),
        lambda model: model[1].register_forward_hook(lambda _, inputs, y: -y),
        lambda model: setattr(model[1], "forward", torch.tanh),
    ],
)
def test_a_live_graph_refuses_a_model_that_was_rebuilt(change):
    def step(self, x):
        return (x + self.shift) * self.helper.scales[0] if self.absent is None else -x

    model = nn.Sequential(Holder(step, absent=None), nn.ReLU())
    model[0].shift, model[0].helper = torch.zeros(3), SimpleNamespace(scales=[torch.ones(3)])
    net = opbridge.compile(model, dense())
    others = [copy.deepcopy(net), opbridge.compile(model, dense(), freeze=True)]
    outer = torch.compile(lambda x: net(x) + 1, backend="eager", fullgraph=True)
    assert_close(outer(dense()), dense() + 1)
    change(model)
    for stale in net, outer:
        with pytest.raises(Exception, match="the model has changed"):
            stale(dense())
    assert_close([other(dense()) for other in others], [dense()] * 2)


def test_a_closure_notices_new_parameters():
    model = nn.Linear(3, 3)
    net = opbridge.compile(lambda x: model(x), dense())
    model.weight.data = torch.eye(3)
    assert_close(net(dense()), model(dense()))
    with torch.enable_grad():
        (net(dense()) + model.bias).sum().backward()
    assert_close(model.bias.grad, torch.full((3,), 2.0 * len(dense())))
    model.load_state_dict(nn.Linear(3, 3).state_dict(), assign=True)
    with pytest.raises(RuntimeError, match="was replaced, at 'weight'"):
        net(dense())


def test_a_function_notices_a_new_tensor_in_its_settings():
    settings = SimpleNamespace(scale=torch.ones(3))
    net = opbridge.compile(lambda x: x * settings.scale, dense())
    settings.scale = torch.zeros(3)
    with pytest.raises(RuntimeError, match="was replaced, at 'scale'"):
        net(dense())


def test_tied_weights_must_stay_tied():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    net = opbridge.compile(model, dense())
    model[1].weight = model[0].weight = nn.Parameter(torch.randn(3, 3))
    assert_close([net(dense()), net(dense())], [model(dense())] * 2)
    model[0].weight = nn.Parameter(torch.randn(3, 3))
    with pytest.raises(RuntimeError, match="'weight' is no longer tied"):
        net(dense())


def test_a_weight_that_was_removed_is_named():
    model = nn.Sequential(nn.Linear(3, 3))
    net = opbridge.compile(model, dense())
    model[0].bias = None
    with pytest.raises(RuntimeError, match=r"its weight '0\.bias' was removed"):
        net(dense())


@pytest.mark.parametrize("read", [float, torch.Tensor.item, lambda x: (x + 0)[None].tolist()[0]])
def test_a_tensor_that_python_read_must_keep_its_values(read):
    model, captured = Holder(lambda self, x: x * read(self.scale) + read(captured)), torch.ones(())
    model.scale = torch.tensor(2.0)
    net = opbridge.compile(model, dense())
    for tensor in model.scale, captured:
        assert_close(net(dense()), dense() * 2 + 1)
        tensor += 1
        with pytest.raises(RuntimeError, match="other values than Python read"):
            net(dense())
        tensor -= 1


def test_a_model_that_torch_compile_wraps():
    model = torch.compile(nn.Linear(3, 3), backend="eager")
    assert_close(opbridge.compile(model, dense())(dense()), model(dense()))


def test_a_hook_that_the_first_call_installs():
    def step(self, x):
        if not self.layer._forward_hooks:
            self.layer.register_forward_hook(lambda _, inputs, y: -y)
        return self.layer(x)

    model = Holder(step)
    model.layer = nn.ReLU()
    net = opbridge.compile(model, dense())
    assert_close([net(dense()), model(dense()), net(dense())], [-dense()] * 3)


def test_changes_that_no_result_depends_on_are_free():
    model = nn.Sequential(nn.Linear(3, 3))
    net = opbridge.compile(model, dense())
    model.epoch = 3
    model.register_buffer("best", torch.zeros(1))
    model.register_forward_hook(lambda *_: None).remove()
    assert_close([net(dense()), net(dense())], [model(dense())] * 2)
