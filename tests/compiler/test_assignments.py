"""A model that assigns to its buffers."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import opbridge

X = torch.tensor([1.0, 2.0])


class Assigning(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step = step
        self.register_buffer("a", torch.ones(2))
        self.register_buffer("b", torch.zeros(2))
        self.register_buffer("unset", None)

    def forward(self, x):
        return self.step(self, x)


def rotate(self, x):
    old = self.a
    self.a, self.b = self.b + x, self.a
    return old[:1], self.b * x


def grow(self, x):
    self.a = torch.cat([self.a, x])
    return self.a.sum()


def accumulate(self, x):
    self.unset = x if self.unset is None else self.unset + x
    return self.unset


def widen(self, x):
    self.a = self.a + x.double()
    return x


def start_from_data(self, x):
    if self.unset is None:
        self.unset = x * 2
    return x - self.unset


def cache(self, x):
    if len(self.a) < 4:
        self.a = torch.arange(4.0)
    return x * self.a[2:]


WAYS = pytest.mark.parametrize(
    "wrap",
    [lambda model: model, nn.Sequential, lambda model: lambda x: model(x)],
    ids=["model", "submodule", "function"],
)


@WAYS
def test_an_assignment_is_a_write(wrap):
    model, eager = Assigning(rotate), Assigning(rotate)
    net = opbridge.compile(wrap(model), X)
    for _ in range(3):
        assert_close(net(X), eager(X))
        assert_close(model.state_dict(), eager.state_dict())


def test_a_function_keeps_one_that_no_result_reads():
    def count(self, x):
        self.b = self.b + 1
        return x

    model = Assigning(count)
    net = opbridge.compile(lambda x: model(x), X)
    assert_close([net(X), net(X), model.b], [X, X, torch.full([2], 2.0)])


@WAYS
@pytest.mark.parametrize("step", [grow, accumulate, widen, start_from_data])
def test_one_that_cannot_be_a_write_is_refused(wrap, step):
    model = Assigning(step)
    with pytest.raises(RuntimeError, match="may change a later call"):
        opbridge.compile(wrap(model), X)
    assert_close(model.state_dict(), Assigning(step).state_dict())


def test_unless_it_fills_a_cache():
    net = opbridge.compile(nn.Sequential(Assigning(cache)), X)
    assert [net(X).tolist(), net(X).tolist()] == [[2, 6]] * 2


def test_it_is_made_while_a_model_with_dropout_trains():
    def average(self, x):
        self.a = 0.5 * self.a + x.detach()
        return x * self.a

    model = nn.Sequential(nn.Linear(2, 2), Assigning(average), nn.Dropout())
    eager = copy.deepcopy(model)
    net = opbridge.compile(model, X)
    for run in net, eager, net, eager:
        run(X).sum().backward()
    assert_close(model.state_dict(), eager.state_dict())
