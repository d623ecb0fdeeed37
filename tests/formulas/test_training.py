"""Derivatives of the module that opbridge.compile gives."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import opbridge
from support.formulas import assert_same_derivatives, doubles


def mlp():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).double()


def gradients(call, model, *inputs):
    leaves = [*model.parameters(), *(x for x in inputs if x.requires_grad)]
    loss = sum(y.square().sum() for y in torch.utils._pytree.tree_leaves(call(*inputs)))
    return torch.autograd.grad(loss, leaves, materialize_grads=True)


def assert_trains_alike(model, *inputs, call=None, **options):
    net = opbridge.compile(call or model, inputs, **options)
    assert_close(gradients(net, model, *inputs), gradients(call or model, model, *inputs))
    return net


def test_any_order_and_any_transform():
    model, x = mlp(), doubles(5, 3)
    net = assert_trains_alike(model, x)
    assert_same_derivatives(lambda x, _: net(x), lambda x, _: model(x), [x, model[0].weight], 3)
    assert_close(*(torch.func.hessian(lambda x, f=f: f(x).sum())(x) for f in (net, model)))
    weights = {name: value.detach() * 2 for name, value in model.named_parameters()}

    def each_sample(f):
        grad = torch.func.grad(lambda weights, x: torch.func.functional_call(f, weights, x).sum())
        return torch.vmap(grad, (None, 0))(weights, torch.stack([x, -x]))

    assert_close(each_sample(net), each_sample(model))


def test_an_optimizer_with_batches_that_vary():
    model = mlp()
    eager = copy.deepcopy(model)
    net = opbridge.compile(model, doubles(5, 3), ({0: torch.export.Dim("batch")},))
    optimizers = [torch.optim.Adam(each.parameters(), 0.1) for each in (net, eager)]
    for size in 5, 8, 1, 9:
        x = doubles(size, 3).detach()
        for each, optimizer in zip((net, eager), optimizers, strict=True):
            optimizer.zero_grad()
            each(x).square().mean().backward()
            optimizer.step()
    assert_close(model.state_dict(), eager.state_dict())


def forces(energy, x):
    x = x.detach().requires_grad_()
    total = energy(x).sum()
    return total, -torch.autograd.grad(total, x, create_graph=True)[0]


def residual(u, x):
    (slope,) = torch.autograd.grad(u(x).sum(), x, create_graph=True)
    (bend,) = torch.autograd.grad(slope[:, 0].sum(), x, create_graph=True)
    return (slope[:, 1] - bend[:, 0]).square().mean()


def penalty(critic, x):
    return torch.vmap(torch.func.grad(lambda row: critic(row).sum()))(x).norm(dim=1)


def with_ops(energy, x):
    return forces(lambda x: energy(opbridge.ops.swiglu(x, x)), x)


@pytest.mark.parametrize("loss", [forces, residual, penalty, with_ops])
def test_inner_derivatives_are_one_graph(loss, tmp_path):
    model, x = mlp(), doubles(5, 3)
    net = assert_trains_alike(model, x, call=lambda x: loss(model, x))
    net.save(tmp_path / "inner.opb")
    x = doubles(5, 3)
    with torch.no_grad():
        results = opbridge.load_graph(tmp_path / "inner.opb")(x)
    assert_close(results, loss(model, x))


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, grad: -grad)


class Sly(nn.Module):
    """All that an exported graph forgets."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)
        self.second.weight = self.first.weight
        self.scale = 2.0

    def forward(self, x):
        with torch.no_grad():
            level = self.first(x).mean()
        y = checkpoint(self.second, self.first(x), use_reentrant=False)
        return {
            "y": Reversed.apply(y) * level * self.scale
            + y.detach() * Reversed.apply(self.first.bias)
        }


def test_the_models_own_rules_of_differentiation_hold():
    assert_trains_alike(Sly().double(), doubles(2, 3))


def test_a_derivative_belongs_to_the_model_as_it_was_compiled():
    model, x = (
        nn.Sequential(
            Sly(),
        )
        .double()
        .eval(),
        doubles(2, 3),
    )
    net, expected = opbridge.compile(model, x), gradients(model, model, x)
    model.train()
    assert_close(gradients(net, model, x), expected)
    assert model.training
    model[0].scale = 5.0
    with pytest.raises(RuntimeError, match="the attribute 'scale' has changed"):
        gradients(net, model, x)
    model[0].scale = 1 + 1.0
    assert_close(gradients(net, model, x), expected)


def test_a_graph_from_eval_mode_does_not_train_without_its_dropout():
    model, x = nn.Sequential(nn.Linear(3, 3), nn.Dropout()).double().eval(), doubles(2, 3)
    net = assert_trains_alike(model, x)
    model.train()
    y = net(x)
    assert_close(y, model[0](x))
    with pytest.raises(RuntimeError, match="the attribute 'training' has changed"):
        y.sum().backward()


def test_a_model_that_acts_otherwise_with_gradients_on_has_no_derivative():
    model, x = mlp(), doubles(2, 3)
    net = opbridge.compile(lambda x: model(x) * (2 if model(x).requires_grad else 3), x)
    with pytest.raises(RuntimeError, match="computes something else when gradients are on"):
        net(x).sum().backward()
    assert_trains_alike(
        model, x, call=lambda x: residual(model, x if x.requires_grad else x.requires_grad_())
    )


class Averaging(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.register_buffer("mean", torch.zeros(3))

    def forward(self, x):
        y = super().forward(x)
        self.mean = 0.9 * self.mean + 0.1 * y.detach().mean(0)
        return y - self.mean


@pytest.mark.parametrize(
    "make",
    [
        Averaging,
        lambda: nn.LSTM(3, 2),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 2)),
    ],
    ids=["average", "lstm", "weight_norm"],
)
def test_several_steps(make):
    model, x = make(), torch.randn(2, 3)
    eager = copy.deepcopy(model)
    net = opbridge.compile(model, x)
    for _ in range(3):
        assert_close(gradients(net, model, x), gradients(eager, eager, x))


def test_a_changed_global_raises():
    settings, x = {"scale": 2.0}, doubles(3)
    net = opbridge.compile(lambda x: x * settings["scale"], x)
    settings["scale"] = 3.0
    with pytest.raises(RuntimeError, match="has changed since it was compiled"):
        net(x).sum().backward()


def test_a_model_that_reads_a_huge_table_compiles_but_has_no_derivative():
    table, x = list(range(200_000)), doubles(3)
    net = opbridge.compile(lambda x: x * table[2], x)
    with pytest.raises(RuntimeError, match="more than 100000 Python objects"):
        net(x).sum().backward()


def test_later_steps_keep_values_and_any_other_derivative_still_follows():
    model, x = mlp(), doubles(40, 3)
    net = assert_trains_alike(model, x)
    y = net(x)
    with torch.profiler.profile() as profile:
        y.sum().backward(inputs=[x, *model.parameters()])
    assert not any("tanh" in event.name for event in profile.events())
    assert_same_derivatives(lambda x, _: net(x), lambda x, _: model(x), [x, model[2].weight], 2)
    model[0].requires_grad_(False)
    for _ in range(2):
        assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (net, model)))


def test_a_parameter_whose_gradient_would_be_lost_raises():
    weight = nn.Parameter(torch.ones(2))
    net = opbridge.compile(lambda x: Reversed.apply(weight) * x, torch.ones(2))
    with pytest.raises(RuntimeError, match="its gradient would be lost"):
        net(torch.ones(2)).sum().backward()


def test_batch_statistics_move_once():
    model, x = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh()).double(), doubles(6, 3)
    eager = copy.deepcopy(model)
    net = opbridge.compile(model, x)
    for _ in range(2):
        assert_close(gradients(net, model, x), gradients(eager, eager, x))
    assert_close(model.state_dict(), eager.state_dict())


def test_dropout_has_one_mask_in_both_passes():
    model, x = nn.Sequential(nn.BatchNorm1d(8), nn.Dropout()), torch.randn(32, 8)
    model[0].bias.data.fill_(10)
    net = opbridge.compile(model, x)
    first, second = net(x), net(x)
    state = torch.get_rng_state()
    assert not torch.equal(first, second)
    for y in first, second:
        assert_close(torch.autograd.grad(y.sum(), model[0].bias)[0], (y != 0).sum(0) * 2.0)
    assert torch.equal(torch.get_rng_state(), state)
    assert model[0].num_batches_tracked == 2


def test_a_model_that_pytorch_runs_in_part():
    model, x = mlp(), doubles(6, 3)
    assert_trains_alike(model, x, call=lambda x: model(x[x[:, 0] > 0]).sum())


def test_autocast_is_that_of_the_compile():
    model, x = mlp().float(), torch.randn(4, 3)
    with torch.autocast("cpu"):
        net, expected = opbridge.compile(model, x), gradients(model, model, x)
    assert_close(gradients(net, model, x), expected, rtol=0.05, atol=0.05)


def test_a_copy_trains_its_own_weights_but_frozen_and_loaded_graphs_raise(tmp_path):
    model, x = mlp(), doubles(2, 3)
    net = opbridge.compile(model, x)
    twin = copy.deepcopy(net)
    assert_close(gradients(twin, twin, x), gradients(model, model, x))
    net.save(tmp_path / "net.opb")
    loaded = opbridge.load_graph(tmp_path / "net.opb"), pickle.loads(pickle.dumps(net))
    for other in opbridge.compile(model, x, freeze=True), *loaded:
        with pytest.raises(RuntimeError, match="only a forward pass"):
            other(x).sum().backward()
