"""What `opbridge.compile` assumed of memory, of Python's state and of the modes is checked."""

import collections
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import opbridge
from support.holders import Holder, dense


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def gapped():
    return torch.arange(24.0).view(4, 6)[:, :3]


def late_read(x):
    doubled = x * 2
    flat = doubled.reshape(-1)
    doubled.add_(1)
    return flat


@pytest.mark.parametrize(
    "function",
    [lambda x: x.contiguous().mul_(2), lambda x: x.reshape(-1).add_(1), late_read],
    ids=["contiguous", "reshape", "late_read"],
)
@pytest.mark.parametrize("layout", [dense, gapped, lambda: dense().view(3, 4).t()])
def test_a_write_beside_a_view_or_copy(function, layout):
    net, ours, theirs = opbridge.compile(function, layout()), layout(), layout()
    assert_close((net(ours), ours), (function(theirs), theirs))
    with pytest.raises(ValueError, match="input 'x' lies otherwise in memory"):
        net(gapped() if layout is dense else dense())


def copies_if_it_must(x):
    return (x if x.is_contiguous() else x.contiguous()).add_(1)


@pytest.mark.parametrize("function", [copies_if_it_must, lambda x: x * x.stride(0)])
@pytest.mark.parametrize(("traced", "other"), [(dense, gapped), (gapped, dense)])
def test_code_that_asks_for_the_layout(function, traced, other):
    net, ours, theirs = opbridge.compile(function, traced()), traced(), traced()
    assert_close((net(ours), ours), (function(theirs), theirs))
    with pytest.raises(ValueError, match="input 'x' lies otherwise in memory"):
        net(other())


def test_asking_for_the_layout_is_free_where_it_changes_nothing():
    net = opbridge.compile(lambda x: (x if x.is_contiguous() else x.contiguous()) + 1, dense())
    assert_close(net(gapped()), gapped() + 1)


@pytest.mark.parametrize(
    "compact", [torch.Tensor.contiguous, lambda y: y.to(memory_format=torch.channels_last)]
)
def test_a_write_to_a_value_that_was_compact_already(compact):
    def function(x):
        y = x * 2
        compact(y).add_(1)
        return y

    x = compact(torch.ones(2, 3, 4, 4))
    net = opbridge.compile(lambda x: function(x), x)
    assert_close(net(x), x * 3)
    with pytest.raises(ValueError, match="lies otherwise in memory"):
        net(x.mT)


@pytest.mark.parametrize("rows", [lambda x: x[:3].expand(4, 3), lambda x: x.unfold(0, 3, 1)])
def test_a_written_input_may_not_overlap_itself(rows):
    net, memory = opbridge.compile(lambda x: x[0].add_(1) * x, dense()), torch.zeros(6)
    with pytest.raises(ValueError, match="writes an argument whose elements share memory"):
        net(rows(memory))
    assert not memory.any()


def test_other_writes_take_any_layout():
    def function(x):
        return (x.add_(1).contiguous() * 2).flatten().relu_()

    ours, theirs = gapped(), gapped()
    assert_close((opbridge.compile(function, dense())(ours), ours), (function(theirs), theirs))


@pytest.mark.parametrize("freeze", [False, True])
def test_as_strided_sees_the_real_storage(freeze):
    def step(self, x):
        return self.table.as_strided([2], [2], 1) + x.as_strided([2], [1], 2)

    model, x = Holder(step, table=torch.arange(9.0)[4:]), torch.arange(8.0)[3:]
    net = opbridge.compile(model, x, freeze=freeze)
    assert net(x).tolist() == [3, 6]
    with pytest.raises(ValueError, match="lies otherwise"):
        net(torch.arange(9.0)[4:])


def test_an_expanded_weight_that_is_replaced():
    model = Holder(lambda self, x: self.rows + x, rows=torch.arange(3.0).expand(4, 3))
    net = opbridge.compile(model, dense())
    model.rows = model.rows * torch.ones(4, 3)
    assert_close(net(dense()), model(dense()))
    model.rows = dense()
    with pytest.raises(RuntimeError, match="'rows' had elements that shared memory"):
        net(dense())


def test_a_weight_whose_storage_has_shrunk():
    model = nn.Linear(3, 5)
    net = opbridge.compile(model, dense())
    model.weight.untyped_storage().resize_(8)
    with pytest.raises(RuntimeError, match="'weight' has a storage that was freed or is too"):
        net(dense())


def test_data_may_be_written_but_not_replaced():
    def add(self, x):
        self.total.data += x
        return self.total.data * 2

    def replace(self, x):
        self.total.data = self.total + x

    net = opbridge.compile(Holder(add, total=torch.zeros(1)), torch.ones(1))
    assert [net(torch.ones(1)).item() for _ in range(2)] == [2, 4]
    with pytest.raises(RuntimeError, match=r"assigns to a tensor's \.data"):
        opbridge.compile(Holder(replace, total=torch.zeros(1)), torch.ones(1))


def test_a_written_buffer_may_not_overlap_another():
    def step(self, x):
        return self.a.add_(x) + self.b

    memory = torch.zeros(4)
    with pytest.raises(ValueError, match="writes 'b_a', which shares memory with 'b_b'"):
        opbridge.compile(Holder(step, a=memory[:2], b=memory[1:3]), torch.ones(2))


def keeps_a_tensor(self, x):
    self.last = x + getattr(self, "last", 0)
    return self.last


def counts(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    return x * self.calls


def warms_up(self, x):
    self.helper.calls += 1
    return x * 2 if self.helper.calls > 5 else x


def smooths(self, x):
    self.helper.recent.append(x)
    return sum(self.helper.recent) if len(self.helper.recent) == 3 else x


def sums_in_a_helper(self, x):
    self.helper.total = self.helper.total + x
    return self.helper.total


@pytest.mark.parametrize("step", [keeps_a_tensor, counts, warms_up, smooths, sums_in_a_helper])
def test_state_in_attributes_is_refused(step):
    model = Holder(step)
    model.helper = SimpleNamespace(calls=0, recent=collections.deque(maxlen=3), total=0)
    with pytest.raises(RuntimeError, match="leaves something in a module's attributes"):
        opbridge.compile(model, torch.ones(2))
    assert model(torch.ones(2)).tolist() == [1, 1]


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_trace_that_fails_leaves_nothing_behind(error):
    def step(self, x):
        self.half_done = x
        raise error

    model = Holder(step)
    before = dict(vars(model))
    with pytest.raises(error):
        opbridge.compile(model, dense())
    assert vars(model).keys() == before.keys()
    assert not torch.overrides.has_torch_function([dense()])


def test_state_in_a_closure_is_refused():
    history, total = [], 0

    def appends(x):
        history.append(x)
        return sum(history)

    def assigns(x):
        nonlocal total
        total = total + x
        return total

    with pytest.raises(RuntimeError, match="may change a later call"):
        opbridge.compile(appends, dense())
    assert history == []
    with pytest.raises(RuntimeError, match="assigns a tensor to a global or nonlocal"):
        opbridge.compile(assigns, dense())


def test_attributes_that_change_no_result_are_taken():
    def step(self, x):
        if not hasattr(self, "table"):
            self.table = torch.arange(3.0).cos()
        self.shown = x * self.table
        return self.shown + 1

    assert_close(opbridge.compile(Holder(step), dense())(dense()), Holder(step)(dense()))


def test_a_pruned_model():
    model = prune.l1_unstructured(nn.Linear(3, 3), "weight", 0.5)
    net = opbridge.compile(model, dense())
    model.weight_orig.neg_()
    assert_close(net(dense()), model(dense()))


def test_replacing_an_item_of_an_argument():
    def function(state):
        state["n"] = state["n"] + 1
        return state["n"] * 2

    with pytest.raises(RuntimeError, match=r"sets the item \['n'\]"):
        opbridge.compile(function, ({"n": torch.ones(1)},))
    with pytest.raises(RuntimeError, match=r"sets the item \[1\]"):
        opbridge.compile(lambda xs: xs.append(xs[0] * 2) or xs[0] + 1, ([torch.ones(1)],))


def test_a_constant_list_is_no_tuple():
    net = opbridge.compile(lambda x, at: x[at] * 1, (dense(), [0, 1]))
    assert_close(net(dense(), [0, 1]), dense()[:2])
    with pytest.raises(ValueError, match="input 'at' has a list where it was compiled with"):
        net(dense(), (0, 1))


def test_order_is_checked_only_where_it_matters():
    a, b, c = torch.arange(3.0).split(1)
    net = opbridge.compile(lambda d: list(d.values())[1] * 1, ({"a": a, "b": b, "c": c},))
    with pytest.raises(TypeError, match="order of the items in input 'd'"):
        net({"b": b, "a": a, "c": c})
    net = opbridge.compile(lambda **named: torch.cat([*named.values()]), {"a": a, "b": b})
    assert net(a=b, b=a).tolist() == [1, 0]
    with pytest.raises(TypeError, match="order of its keywords"):
        net(b=b, a=a)
    net = opbridge.compile(lambda d: {k: x + 1 for k, x in d.items()}, ({"a": a, "b": b},))
    assert net({"b": b, "a": c}) == {"a": 3, "b": 2}


@pytest.mark.parametrize("splits", [False, True])
def test_no_gradient_passes_a_write_unnoticed(splits):
    def step(self, x):
        self.total.add_(x)
        with torch.no_grad():
            self.average.lerp_(x, 0.5)
        return x.relu_().nonzero() if splits else x.relu_()

    model = Holder(step, total=torch.zeros(2), average=torch.zeros(2))
    net = opbridge.compile(model, torch.ones(2))
    with torch.enable_grad():
        leaf = torch.tensor([-1.0, 1.0], requires_grad=True)
        hidden = leaf * 2
        net(hidden)
        for written in hidden, model.total:
            with pytest.raises(RuntimeError, match="only a forward pass"):
                (written + leaf).sum().backward(retain_graph=True)
    assert (hidden.tolist(), model.average.tolist()) == ([0, 2], [-1, 1])
    assert not model.average.requires_grad


def test_no_gradient_passes_a_write_under_func_grad():
    net = opbridge.compile(torch.relu_, torch.ones(2))

    def loss(x):
        hidden = x * 2
        net(hidden)
        return hidden.sum()

    with pytest.raises(RuntimeError, match="only a forward pass"):
        torch.func.grad(loss)(torch.tensor([-1.0, 1.0]))


def test_what_pytorch_runs_of_a_frozen_model_gives_no_gradient_either():
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x[x > 0])

    net = opbridge.compile(Reversed.apply, torch.ones(2), freeze=True)
    with torch.enable_grad(), pytest.raises(RuntimeError, match="only a forward pass"):
        net(torch.ones(2, requires_grad=True)).sum().backward()
