import pytest
import torch

from library.checks import LAYOUTS, SPECIAL_VALUES, assert_matches
from opbridge import ops


def check_steps(param, grads, layout=LAYOUTS["compact"], **settings):
    """Each step starts from our own state, so that 16-bit rounding does not add up."""
    ours = [layout(x) for x in (param.clone(), torch.zeros_like(param), torch.zeros_like(param))]
    exact = param.double().clone()
    named = dict(settings)
    betas = (named.pop("beta1", 0.9), named.pop("beta2", 0.999))
    optimizer = torch.optim.AdamW([exact], betas=betas, foreach=False, **named)
    for step, grad in enumerate(grads, start=1):
        exact.grad = grad.double()
        optimizer.step()
        ops.adamw_step_(ours[0], layout(grad), *ours[1:], step, **settings)
        state = optimizer.state[exact]
        for actual, wanted in zip(
            ours, [exact, state["exp_avg"], state["exp_avg_sq"]], strict=True
        ):
            assert_matches(actual, wanted)
            wanted.copy_(actual)


def test_defaults_and_shapes(randn):
    for shape in [(), (0, 3), (1,), (33,), (7, 64), (40_003,)]:
        check_steps(randn(*shape), randn(3, *shape))


@pytest.mark.parametrize("beta1", [0.0, 0.3, 0.8])
def test_settings(beta1, randn):
    settings = {"lr": 0.1, "beta1": beta1, "beta2": 0.9, "eps": 0.01, "weight_decay": 0.5}
    check_steps(randn(100), randn(6, 100), **settings)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_layouts(layout, randn):
    check_steps(randn(5, 37), randn(2, 5, 37), layout, lr=0.1)


def test_nan_and_infinity(randn):
    param, grads = randn(20), randn(3, 20)
    param[:5] = grads[0, 5:10] = grads[1, 8:13] = torch.tensor(SPECIAL_VALUES)
    check_steps(param, grads)


def test_a_long_run_stays_with_pytorch(device):
    param = torch.randn(257, device=device)
    twin, exp_avg, exp_avg_sq = param.clone(), torch.zeros_like(param), torch.zeros_like(param)
    optimizer = torch.optim.AdamW([twin])
    for step in range(1, 201):
        twin.grad = torch.randn_like(twin)
        optimizer.step()
        ops.adamw_step_(param, twin.grad, exp_avg, exp_avg_sq, step)
    # Each step may round differently once.
    torch.testing.assert_close(param, twin, rtol=200 * torch.finfo().eps / 2, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "value"),
    [("step", 0), ("lr", -1), ("beta1", 1), ("beta2", -0.1), ("eps", -1), ("weight_decay", -1)],
)
def test_a_bad_setting_raises_and_changes_nothing(name, value, device):
    tensors = torch.ones(4, 8, device=device)
    with pytest.raises(RuntimeError, match=f"'{name}' is {value}"):
        ops.adamw_step_(*tensors, **{"step": 1, name: value})
    assert (tensors == 1).all()
