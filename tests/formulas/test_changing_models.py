"""A compiled model that changes while it trains gives eager's gradients, or raises."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import opbridge

X = torch.linspace(-1, 1, 18).view(6, 3)


class Adjustable(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.dropout = nn.Linear(3, 3), nn.Dropout()
        self.activation, self.clip, self.axes = torch.tanh, None, {"sum": [0]}

    def forward(self, x):
        y = self.activation(self.dropout(self.layer(x))) * getattr(self, "gain", 1)
        y = y if self.clip is None else y.clamp(max=self.clip)
        trained = [p.square().sum() for p in self.parameters() if p.requires_grad]
        return y.sum(self.axes["sum"]).square().sum() + sum(trained) / len(trained)


def assign(model, name, value):
    before = dict(vars(model))
    setattr(model, name, value)
    return lambda: vars(model).update(before) if name in before else delattr(model, name)


def test_each_change_is_refused_until_it_is_undone():
    model = Adjustable().eval()
    net = opbridge.compile(model, X)
    modules = nn.modules.module

    def freeze():
        model.layer.bias.requires_grad_(False)
        return model.layer.bias.requires_grad_

    for change, cause in (
        (lambda: assign(model, "clip", 0.1), "attribute 'clip'"),
        (lambda: assign(model, "activation", torch.relu), "attribute 'activation'"),
        (lambda: assign(model, "axes", {"sum": [1]}), "attribute 'axes'"),
        (lambda: assign(model, "gain", 2), "attribute 'gain'"),
        (freeze, "requires_grad of a weight"),
        (lambda: net.train().eval, "compiled in eval mode"),
        (lambda: model.layer.register_full_backward_pre_hook(lambda *_: None).remove, "hook"),
        (lambda: modules.register_module_forward_hook(lambda *_: None).remove, "hook"),
    ):
        undo = change()
        try:
            with pytest.raises(RuntimeError, match=cause):
                net(X).backward()
        finally:
            undo()
        assert_close(*(torch.autograd.grad(f(X), model.layer.weight) for f in (net, model)))


def test_a_part_may_stay_in_eval_mode():
    model = Adjustable()
    model.dropout.eval()
    net = opbridge.compile(model, X).train()
    assert_close(*(torch.autograd.grad(f(X), model.layer.weight) for f in (net, model)))


def test_a_llama_trains():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, use_cache=False)
    model, tokens = transformers.LlamaForCausalLM(config), torch.randint(16, (2, 4))
    batch = {"input_ids": tokens, "labels": tokens}
    runs = opbridge.compile(model, batch).train(), model
    assert_close(*(torch.autograd.grad(f(**batch).loss, list(model.parameters())) for f in runs))


def test_a_model_sees_which_weights_are_trained_under_any_transform():
    model = Adjustable().eval()
    weight = model.layer.weight.detach()

    def derivatives(f):
        def loss(weight):
            return torch.func.functional_call(f, {"layer.weight": weight}, X)

        return torch.func.grad(loss)(weight), torch.func.jacfwd(f)(X)

    assert_close(derivatives(opbridge.compile(model, X)), derivatives(model))


def test_a_model_whose_python_needs_a_buffers_value_is_refused():
    with pytest.raises(RuntimeError, match="BatchNorm1d: its Python code needs a tensor's values"):
        opbridge.compile(nn.BatchNorm1d(3, momentum=None), X)


class Shifted(nn.Module):
    """Eager's backward reads neither `first.weight` nor `shift`."""

    def __init__(self, norm):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(3, 4), norm, nn.Linear(4, 1)
        self.shift = nn.Parameter(torch.ones(4))

    def forward(self, x):
        return self.last(self.norm(self.first(x)).tanh() + self.shift).square().sum()


@pytest.mark.parametrize("norm", [nn.Identity, lambda: nn.BatchNorm1d(4)], ids=["pure", "writes"])
def test_a_step_that_no_version_counter_shows_does_not_reach_the_backward(norm):
    model = Shifted(norm())
    eager = copy.deepcopy(model)
    net = opbridge.compile(model, X)
    for _ in range(3):
        grads = []
        for run, owner in (net, model), (eager, eager):
            first = run(X)
            owner.first.weight.data.neg_()
            second = run(X)
            owner.shift.data.mul_(2)
            grads.append(torch.autograd.grad(first + 2 * second, list(owner.parameters())))
        assert_close(*grads)


def test_calls_that_await_one_backward_share_a_copy_of_the_weights():
    cell, addresses = nn.Linear(3, 3), set()
    net, x = opbridge.compile(cell, X), X

    def pack(saved):
        addresses.update([saved.data_ptr()] if saved.shape == (3, 3) else [])
        return saved

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved):
        for _ in range(3):
            x = net(x)
    assert len(addresses - {cell.weight.data_ptr()}) == 1
    ends = x, cell(cell(cell(X)))
    assert_close(*(torch.autograd.grad(y.sum(), cell.weight) for y in ends))


class Forces(nn.Module):
    def __init__(self):
        super().__init__()
        self.energy = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh())
        self.register_buffer("level", torch.zeros(()))

    def forward(self, x):
        x = x.detach().requires_grad_()
        total = self.energy(x).square().sum()
        self.level.add_(total.detach())
        return torch.autograd.grad(total, x, create_graph=True)[0]


def test_a_function_may_write_the_buffers_of_a_model_whose_derivative_it_takes():
    model = Forces().double()
    eager, x = copy.deepcopy(model), torch.randn(6, 3).double()
    net = opbridge.compile(lambda x: model(x), x)
    for _ in range(2):
        for run in net, eager:
            run(x).square().sum().backward()
    assert_close(model.state_dict(), eager.state_dict())
    assert_close(*([p.grad for p in each.parameters()] for each in (model, eager)))
    assert not any(buffer.requires_grad for buffer in model.buffers())


def test_a_write_to_any_other_outside_tensor_is_refused_before_it_is_made():
    count = torch.zeros(())
    with pytest.raises(RuntimeError, match="writes a tensor that is neither an argument nor"):
        opbridge.compile(lambda x: nn.ReLU()(x) + count.add_(1), X)
    assert count == 0
