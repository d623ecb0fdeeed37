"""Writes are made in place, cost what they touch, and leave what eager mode leaves."""

import copy
import re

import pytest
import torch
from torch import nn

import opbridge
from support import ROOT
from support.compiler import explained
from support.holders import Holder

ROW, AT = torch.arange(64.0).view(1, 64), torch.tensor([5])


def bytes_moved(text):
    return sum(map(int, re.findall(r"(\d+) bytes moved", text)))


def adamw(state, row, at):
    parts = state[0, 3], row[0], state[1, 3], state[2, 3]
    opbridge.ops.adamw_step_(*parts, 1, 0.1)


def reads_before_it_writes(state, row, at):
    old = state[1].index_select(0, at).exp()
    state[1].index_copy_(0, at, row)
    return old + state[1, 5]


WRITES = {
    "index_copy_": lambda state, row, at: state.index_copy_(1, at, row.expand(3, 1, 64))[0, 5] * 2,
    "an index": lambda state, row, at: state.__setitem__((slice(None), at), row),
    "a layer's index": lambda state, row, at: state[2].__setitem__(at, row),
    "a transposed layer": lambda state, row, at: state[1].t().index_copy_(1, at, row.t())[:, 5] + 1,
    "slices": lambda state, row, at: state[1:, 7:9, ::2].copy_(row[:, :32]).sum(),
    "an addition": lambda state, row, at: state[0, -1].add_(row[0]).sum(),
    "a move within it": lambda state, row, at: state[0].__setitem__(at, state[1, :1]),
    "a flattened view": lambda state, row, at: state.view(-1)[70:134].copy_(row[0]).sum(),
    "two writes": lambda state, row, at: state[0, 0].zero_() + state[2, at].add_(row),
    "a read before the write": reads_before_it_writes,
    "a mut op on three views": adamw,
}


def compiled(entry, function, inputs):
    if entry == "backend":
        return torch.compile(function, backend="opbridge", fullgraph=True)
    return opbridge.compile(function, inputs)


@pytest.mark.parametrize("entry", ["compile", "backend"])
@pytest.mark.parametrize("name", WRITES)
def test_a_write_costs_what_it_touches(name, entry):
    state = torch.rand(3, 4096, 64)
    wanted, version = state.clone(), state._version
    with explained() as texts:
        net = compiled(entry, WRITES[name], (state, ROW, AT))
        for row in ROW, ROW + 1:
            torch.testing.assert_close(net(state, row, AT), WRITES[name](wanted, row, AT))
    torch.testing.assert_close(state, wanted)
    assert state._version > version
    assert "in place" in "".join(texts)
    assert bytes_moved("".join(texts)) < state.nbytes / 100


def both_caches(keys, values, row, at):
    keys.index_copy_(1, at, row.expand(2, 1, 64))
    values[:, 3:5] = row
    return keys[:, 4:6] * values[:, 4:6]


@pytest.mark.parametrize("entry", ["compile", "backend", "buffers"])
@pytest.mark.parametrize("axis", [0, 1])
def test_disjoint_views_of_one_buffer(entry, axis):
    memory = torch.rand(2, 2, 4096, 64)
    wanted = memory.clone()
    keys, values = memory.select(axis, 0), memory.select(axis, 1)
    with explained() as texts:
        if entry == "buffers":
            model = Holder(lambda self, *x: both_caches(self.k, self.v, *x), k=keys, v=values)
            got = opbridge.compile(model, (ROW, AT))(ROW, AT)
        else:
            got = compiled(entry, both_caches, (keys, values, ROW, AT))(keys, values, ROW, AT)
    torch.testing.assert_close(
        got, both_caches(wanted.select(axis, 0), wanted.select(axis, 1), ROW, AT)
    )
    torch.testing.assert_close(memory, wanted)
    if entry != "backend" or axis == 0:  # Otherwise PyTorch cannot tell that they are disjoint.
        assert 0 < bytes_moved("".join(texts)) < memory.nbytes / 100


def swap(a, b):
    old = a.clone()
    a.copy_(b)
    b.copy_(old)


def needs_the_old_value(a, b):
    new = a.index_fill(0, torch.tensor([1]), 7)
    change = (new - a).cumsum(0)
    a.copy_(new)
    return change, new, a


HAZARDS = [
    swap,
    needs_the_old_value,
    lambda a, b: a.copy_(a.t().clone()),
    lambda a, b: a[1:].copy_(a[:-1] * 2),
    lambda a, b: a.sub_(a.mean(0)).mul_(b.add_(a).flip(0)),
    lambda a, b: (a.add_(1), b.copy_(a)),
    lambda a, b: (a.cumsum_(0), b.mul_(a[0, 0])),
]


@pytest.mark.parametrize("skipped", ["", "fuse"])
@pytest.mark.parametrize("function", HAZARDS)
def test_no_reader_sees_a_write_too_soon(function, skipped, monkeypatch):
    monkeypatch.setenv("OPBRIDGE_SKIP_PASSES", skipped)
    inputs = torch.randn(40, 40), torch.randn(40, 40)
    copies = copy.deepcopy(inputs)
    got = opbridge.compile(function, inputs)(*inputs)
    torch.testing.assert_close((got, inputs), (function(*copies), copies), rtol=1e-4, atol=1e-4)
    for result in torch.utils._pytree.tree_leaves(got):
        assert result is None or result.data_ptr() not in [x.data_ptr() for x in inputs]


@pytest.mark.parametrize("foreach", [False, True])
def test_an_optimizers_update_is_one_kernel_for_each_parameter(foreach):
    models = [nn.Linear(40, 30) for _ in range(2)]
    models[1].load_state_dict(models[0].state_dict())
    ours, theirs = (torch.optim.SGD(m.parameters(), 0.1, 0.9, foreach=foreach) for m in models)
    step, x = ours.step, torch.randn(5, 40)
    with explained() as texts:
        for _ in range(3):
            for model in models:
                model(x).square().sum().backward()
            step()
            theirs.step()
            step = torch.compile(ours.step, backend="opbridge")
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict())
    assert [line.count("in place") for line in texts[-1].splitlines()[1:]] == [2, 2]


def write_row(self, row, at):
    return self.rows.index_copy_(0, at, row * self.gain)[5] + 0


def row_writer():
    return Holder(write_row, rows=torch.zeros(8, 64), gain=nn.Parameter(torch.ones(64)))


def test_autograd_notices_a_write():
    model = row_writer()
    net, weight = opbridge.compile(model, (ROW, AT)), torch.ones(64, requires_grad=True)
    loss = (model.rows * weight).sum()
    with torch.no_grad():
        net(ROW, AT)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_frozen_graph_writes_in_place_with_gradients_on():
    net = opbridge.compile(row_writer(), (ROW, AT), freeze=True)
    row = ROW.clone().requires_grad_()
    with torch.profiler.profile() as profile:
        result = net(row, AT)
    assert not {"aten::clone", "aten::copy_"} & {event.name for event in profile.events()}
    assert torch.equal(net.rows[5], ROW[0])
    for tensor in result, net.rows:
        with pytest.raises(RuntimeError, match="only a forward pass"):
            tensor.sum().backward()


@torch.no_grad()
def test_a_profile_writes_nothing_and_a_tracer_sees_the_write():
    model = row_writer()
    net = opbridge.compile(model, (ROW, AT))
    net.profile(ROW, AT)
    assert not model.rows.any()
    torch.compile(net, fullgraph=True)(ROW, AT)
    assert torch.equal(model.rows[5], ROW[0])


@torch.no_grad()
def test_a_lazy_clone_keeps_its_values():
    model = row_writer()
    net, before = opbridge.compile(model, (ROW, AT)), torch._lazy_clone(model.rows)
    net(ROW, AT)
    assert model.rows.any()
    assert not before.any()


def test_another_librarys_op_may_keep_what_it_wrote():
    kept = []

    @torch.library.custom_op("test_writes::bump", mutates_args=["x"])
    def bump(x: torch.Tensor) -> None:
        kept.append(x.add_(1))

    def function(x):
        y = x * 2
        bump(y)
        return y.cumsum(0).exp().cumsum(0)

    net = opbridge.compile(function, torch.ones(3))
    got = [net(torch.full([3], value)) for value in (0.0, 1.0)]
    assert [x.tolist() for x in kept] == [[1] * 3, [3] * 3]
    torch.testing.assert_close(got[1], function(torch.ones(3)))


@pytest.mark.parametrize("version", [2, 3])
def test_a_stored_bundle_keeps_its_state(version):
    net = opbridge.load_graph(ROOT / f"tests/compiler/data/writes_version_{version}.opb")
    x = torch.ones(3)
    assert [net(x, torch.tensor([at]))[0] for at in (0, 3, 0)] == [1, 3, 6]
    assert (x.tolist(), net.rows[:, 0].tolist()) == ([8, 8, 8], [4, 0, 0, 2])


@torch.library.custom_op("writes::increment", mutates_args=["x"])
def increment(x: torch.Tensor) -> None:
    x.add_(1)


@torch.library.custom_op("writes::increment_all", mutates_args=["tensors"])
def increment_all(tensors: list[torch.Tensor]) -> None:
    torch._foreach_add_(tensors, 1)


@pytest.mark.parametrize("entry", ["compile", "backend", "buffers"])
@pytest.mark.parametrize("write", [increment, lambda x: increment_all([x])])
def test_an_op_writes_the_right_part_of_a_slice(entry, write):
    def function(x):
        write(x[1].add_(10))
        return x + 0

    for lay_out in lambda x: x[1:], lambda x: x[:3].t():
        memory, wanted = torch.zeros(2, 4, 3)
        if entry == "buffers":
            opbridge.compile(Holder(lambda self: function(self.x), x=lay_out(memory)), ())()
        else:
            compiled(entry, function, (torch.zeros(3, 3),))(lay_out(memory))
        function(lay_out(wanted))
        assert torch.equal(memory, wanted)
