"""opbridge.optim.AdamW beside PyTorch's own."""

import copy
import pickle

import pytest
import torch
from torch.optim import lr_scheduler

import opbridge
from library.checks import assert_matches
from opbridge.optim import AdamW

SHAPES = [(3, 5), (), (0,), (4099,), (9000,)]


def make_params(device, shapes=SHAPES, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype).to(device).requires_grad_() for shape in shapes]


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def make_pair(params, **settings):
    """Ours and PyTorch's, on copies, with the last parameter in a group of its own."""

    def groups():
        *most, last = (x.detach().clone().requires_grad_() for x in params)
        return [{"params": most}, {"params": [last], "lr": 0.3, "weight_decay": 0}]

    return AdamW(groups(), **settings), torch.optim.AdamW(groups(), **settings)


def step_both(pair, steps=3, schedulers=()):
    """Each step leaves out another parameter, so their counts differ."""
    for step in range(steps):
        for at, twins in enumerate(zip(*map(params_of, pair), strict=True)):
            grad = torch.randn(twins[0].shape, dtype=twins[0].dtype).to(twins[0].device) / 3**step
            for param in twins:
                param.grad = None if at == step else grad.clone()
        for each in *pair, *schedulers:
            each.step()
    torch.testing.assert_close(*map(params_of, pair))
    states = (each.state_dict()["state"] for each in pair)
    torch.testing.assert_close(*states, check_device=False)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"lr": 0.1, "betas": (0.3, 0.5), "eps": 0.01, "weight_decay": 0.5, "maximize": True},
        {"lr": 0.1, "betas": (0.9, 0.5), "amsgrad": True},
        {"lr": torch.tensor(0.1), "foreach": False},
    ],
)
def test_settings(settings, device):
    step_both(make_pair(make_params(device), **settings))


@pytest.mark.parametrize("amsgrad", [False, True])
def test_each_dtype(device, dtype, amsgrad):
    params = make_params(device, dtype=dtype)
    params.append(params[-1].detach().clone()[1:])  # Its address is not aligned.
    exact = [x.detach().to(torch.float64, copy=True) for x in params]
    for param, twin in zip(params, exact, strict=True):
        param.grad = torch.randn_like(param)
        twin.grad = param.grad.double()
    AdamW(params, lr=0.1, amsgrad=amsgrad).step()
    torch.optim.AdamW(exact, lr=0.1, amsgrad=amsgrad).step()
    for param, twin in zip(params, exact, strict=True):
        assert_matches(param.detach(), twin, scale=1)


def test_many_tensors_take_one_call_for_each_group(device, monkeypatch):
    calls, op = [], opbridge.ops._adamw_group_
    monkeypatch.setattr(opbridge.ops, "_adamw_group_", lambda *given: calls.append(op(*given)))
    step_both(make_pair(make_params(device, [[size % 7] for size in range(130)])), steps=1)
    assert len(calls) == 2


def test_layouts_and_types_in_one_group(device):
    images = torch.randn(2, 3, 4, 5, device=device).to(memory_format=torch.channels_last)
    params = [images, images[0, 0].T, *make_params(device, [[3]], torch.complex64)]
    step_both(make_pair(params + make_params(device, [[3], [3]], torch.float64), lr=0.1))


@pytest.mark.parametrize("settings", [{}, {"fused": True}])
def test_state_dicts_go_both_ways(settings, device):
    pair = make_pair(make_params(device), lr=0.1, **settings)
    step_both(pair)
    saved = [copy.deepcopy(each.state_dict()) for each in pair]
    assert saved[0]["param_groups"] == saved[1]["param_groups"]
    pair = make_pair(params_of(pair[0]))
    for each, state in zip(pair, reversed(saved), strict=True):
        each.load_state_dict(state)
    step_both(pair)


def test_a_scheduler_of_the_rate_and_the_momentum(device):
    pair = make_pair(make_params(device))
    step_both(pair, 5, [lr_scheduler.OneCycleLR(each, 0.2, total_steps=8) for each in pair])


@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("unscales_first", [False, True])
def test_grad_scaler(unscales_first, fused, device):
    """accelerate holds its scheduler back when it sees that no step was called."""
    pair, calls = make_pair(make_params(device), lr=0.1, eps=1.0, fused=fused), []
    pair[0].register_step_post_hook(lambda *_: calls.append(1))
    for optimizer in pair:
        scaler = torch.amp.GradScaler(device)
        for factor in 1, torch.inf, 2:
            optimizer.zero_grad()
            scaler.scale(sum(x.square().sum() for x in params_of(optimizer)) * factor).backward()
            if unscales_first:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2**15
    torch.testing.assert_close(*([(x, x.grad) for x in params_of(each)] for each in pair))
    assert pair[0].state_dict()["state"][0]["step"] == 2
    assert len(calls) == (3 if fused else 2)


@pytest.mark.filterwarnings("ignore:.*duplicate parameters")
def test_tied_weights_that_are_listed_twice():
    results = []
    for optimizer_class in AdamW, torch.optim.AdamW:
        first, second = torch.ones(3), torch.ones(3)
        alias = second.detach()
        first.grad = second.grad = alias.grad = torch.arange(3.0)
        optimizer_class([first, second, first, alias], lr=0.1).step()
        results.append([first, second])
    torch.testing.assert_close(*results)


def test_closures_hooks_copies_and_versions():
    param, seen = torch.ones(2, requires_grad=True), []
    torch.optim.AdamW([param])  # It wraps the step of its own class.
    optimizer = AdamW([param], capturable=True)
    optimizer.register_step_post_hook(lambda *_: seen.append(1))
    stale = param.square().sum()
    assert optimizer.step(lambda: param.sum().backward() or 7) == 7
    assert seen == [1]
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        stale.backward()
    for twin in copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer)):
        twin.param_groups[0]["lr"] = 0.0
        params_of(twin)[0].grad = torch.ones(2)
        twin.step()
        assert torch.equal(params_of(twin)[0], param)
        assert twin.state_dict()["state"][0]["step"] == 2


def test_what_it_cannot_do_raises_before_any_write():
    dense, sparse = torch.ones(2), torch.ones(2)
    dense.grad, sparse.grad = torch.ones(2), torch.ones(2).to_sparse()
    with pytest.raises(RuntimeError, match="takes dense gradients"):
        AdamW([{"params": dense}, {"params": sparse}]).step()
    assert dense.tolist() == [1, 1]
    with pytest.raises(ValueError, match="not differentiable"):
        AdamW([dense], differentiable=True)
    for setting, value in ("betas", (1.0, 0.9)), ("decoupled_weight_decay", False):
        optimizer = AdamW([dense])
        optimizer.param_groups[0][setting] = value
        with pytest.raises(ValueError, match=setting.partition("_")[0]):
            optimizer.step()


@pytest.mark.parametrize("is_tensor", [False, True])
def test_a_captured_step_counts_on_and_follows_its_scheduler(gpu, is_tensor):
    params = make_params(gpu)
    twins = copy.deepcopy(params)
    lr = torch.tensor(0.1, device=gpu) if is_tensor else 0.1
    pair = AdamW(params, lr, capturable=True), torch.optim.AdamW(twins, 0.1)
    schedulers = [lr_scheduler.OneCycleLR(each, 0.2, total_steps=8) for each in pair]
    for param, twin in zip(params, twins, strict=True):
        param.grad = twin.grad = torch.randn_like(param)
    for each in *pair, *schedulers:
        each.step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        pair[0].step()
    for _ in range(4):
        params[0].grad.normal_()
        graph.replay()
        for each in pair[1], *schedulers:
            each.step()
    torch.testing.assert_close(params, twins)
    assert pair[0].state[params[0]]["step"] == 5


@pytest.mark.parametrize(("capturable", "advice"), [(False, "capturable=True"), (True, "one step")])
def test_a_capture_that_would_go_stale_raises(gpu, capturable, advice):
    param = torch.ones(2, device=gpu)
    param.grad = torch.ones_like(param)
    optimizer = AdamW([param], capturable=capturable)
    with pytest.raises(RuntimeError, match=advice), torch.cuda.graph(torch.cuda.CUDAGraph()):
        optimizer.step()
