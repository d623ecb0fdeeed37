import math

import pytest
import torch
import torch.nn.functional as F

from library.checks import LAYOUTS, SPECIAL_VALUES, check
from opbridge import ops

INFINITY = float("inf")


def targets_for(logits):
    return torch.randint(logits.shape[-1], logits.shape[:-1], device=logits.device)


def check_loss(logits, target, *rest, **options):
    check("cross_entropy", logits, target, *rest, gradients=1, **options)


def test_class_counts(randn):
    for classes in [1, 2, 7, 16, 33, 1000, 2049, 50_257]:
        logits = randn(9, classes) * 3
        target = targets_for(logits)
        target[:2] = torch.tensor([0, classes - 1])
        check_loss(logits, target)


def test_ranks_and_row_counts(randn):
    for shape in [(11,), (2, 3, 4, 11), (3001, 40)]:
        logits = randn(*shape)
        check_loss(logits, targets_for(logits))


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_layouts(layout, randn):
    logits = randn(3, 5, 131)
    check_loss(logits, targets_for(logits), layout=layout)


@pytest.mark.parametrize("ignore_index", [-100, 0, 3, 2**40])
def test_ignored_rows(ignore_index, randn):
    logits = randn(20, 37)
    target = targets_for(logits)
    target[::3] = ignore_index
    check_loss(logits, target, ignore_index)


def test_nothing_to_average_gives_nan(randn, device):
    for rows, classes in [(4, 9), (0, 9), (4, 0)]:
        logits = randn(rows, classes).requires_grad_()
        loss = ops.cross_entropy(logits, torch.full((rows,), -100, device=device))
        loss.backward()
        assert loss.isnan()
        assert torch.equal(logits.grad, torch.zeros_like(logits))


def test_masked_logits(randn, device):
    logits = randn(4, 40_000)
    logits[0, :39_000] = logits[1, 5:] = logits[2, ::2] = logits[3, 1:] = -INFINITY
    check_loss(logits, torch.tensor([39_500, 2, 1, 0], device=device))


@pytest.mark.parametrize("value", SPECIAL_VALUES[:3])
@pytest.mark.parametrize("label", [1, 7, -100])
def test_nan_and_infinity(value, label, randn, device):
    for columns in [7, -1, slice(None)]:
        logits = randn(3, 2500)
        logits[1, columns] = value
        check_loss(logits, torch.tensor([0, label, 2], device=device))


def test_large_logits_lose_nothing(device):
    rising = torch.linspace(-300, 0, 40_000, device=device).expand(3, -1)
    for logits in [torch.randn(5, 300, device=device) + 1e6, rising, rising - 1e4]:
        check_loss(logits, targets_for(logits))


def test_long_sums_do_not_drift(device):
    for rows, classes in [(1, 4_000_001), (1_000_000, 3)]:
        logits = torch.full((rows, classes), -0.1, device=device)
        logits[:, 0] = 0
        loss = ops.cross_entropy(logits, torch.zeros(rows, dtype=torch.int64, device=device))
        exact = math.log(1 + (classes - 1) * math.exp(logits[0, 1].item()))
        assert loss.item() == pytest.approx(exact, rel=1e-6)


@pytest.mark.parametrize("label", [-1, 5, 2**32, -(2**63)])
def test_a_target_out_of_range_raises(label):
    with pytest.raises(RuntimeError, match=f"'target' holds {label} at position 1.* 5 classes"):
        ops.cross_entropy(torch.zeros(3, 5), torch.tensor([0, label, 4]))


def test_the_backward_checks_its_targets_too():
    softmax, count = torch.ones(1, 2, dtype=torch.float64), torch.tensor(1)
    with pytest.raises(RuntimeError, match="'target' holds 5"):
        ops.cross_entropy_backward(
            torch.ones(()), torch.zeros(1, 5), torch.tensor([5]), -100, softmax, count
        )


def test_autocast_gives_float32(device):
    logits = torch.randn(6, 50, device=device, dtype=torch.bfloat16, requires_grad=True)
    target = targets_for(logits)
    with torch.autocast(device, torch.bfloat16):
        loss = ops.cross_entropy(logits, target)
    expected = F.cross_entropy(logits.float(), target)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(
        torch.autograd.grad(loss, logits), torch.autograd.grad(expected, logits)
    )


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0.0, 0.2, 1.0])
def test_reductions_and_smoothing(reduction, smoothing, randn, device):
    for classes in 13, 1101:
        target = torch.tensor([[3, -100, 0], [12, 12, 5]], device=device)
        logits = randn(2, 3, classes) + 3
        check("cross_entropy", logits, target, -100, reduction, smoothing, gradients=1)


def test_bad_settings_raise(device):
    logits, target = torch.ones(2, 3, device=device), torch.zeros(2, device=device).long()
    with pytest.raises(RuntimeError, match="'mean', 'sum' or 'none'"):
        ops.cross_entropy(logits, target, reduction="batchmean")
    for reduction in "mean", "none":
        with pytest.raises(RuntimeError, match=r"'label_smoothing' is 1\.5"):
            ops.cross_entropy(logits, target, reduction=reduction, label_smoothing=1.5)
