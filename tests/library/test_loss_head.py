"""linear_cross_entropy and linear_log_probs, against float64 PyTorch with whole logits."""

import pytest
import torch
import torch.nn.functional as F

from library.checks import LAYOUTS, cross_entropy
from opbridge import ops
from opbridge._losses import products, sweep


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    """Small heads then take several chunks and slabs, as real ones do."""
    monkeypatch.setattr(sweep, "_FEW_LOGITS", {"cpu": 1, "cuda": 1})
    monkeypatch.setattr(sweep, "_SLAB", 48)


def logits_of(hidden, weight, bias, scale=1.0, softcap=None):
    logits = F.linear(hidden, weight, bias) * scale
    return logits if softcap is None else softcap * torch.tanh(logits / softcap)


def plain_loss(hidden, weight, target, bias=None, scale=1.0, softcap=None, **settings):
    return cross_entropy(logits_of(hidden, weight, bias, scale, softcap), target, **settings)


def plain_log_probs(hidden, weight, target, bias=None, **settings):
    logits = logits_of(hidden, weight, bias, **settings)
    entropy = -(logits.softmax(-1) * logits.log_softmax(-1).clamp(min=-1e4)).sum(-1)
    return -cross_entropy(logits, target, reduction="none"), entropy * (target != -100)


def make_head(device, dtype=torch.float32, rows=(3, 7), width=19, classes=131):
    tensors = torch.randn(*rows, width), torch.randn(classes, width) / 3, torch.randn(classes)
    hidden, weight, bias = (x.to(device, dtype).requires_grad_() for x in tensors)
    target = torch.randint(classes, rows).where(torch.rand(rows) < 0.8, -100)
    return hidden, weight, target.to(device), bias


def assert_near(actual, exact, dtype):
    """As in PyTorch, 16-bit logits and their gradients are rounded between the matmuls."""
    for ours, theirs in zip(actual, exact, strict=True):
        assert ours.shape == theirs.shape
        bound = torch.finfo(dtype).eps * (3 if dtype.itemsize == 2 else 30)
        assert (ours - theirs).norm() <= bound * theirs.norm()


def check(ours, theirs, head, factor=1.0, **settings):
    dtype = head[0].dtype
    exact_head = [x.detach().double().requires_grad_(x.requires_grad) for x in head]
    exact_head[2] = head[2]
    actual, exact = (
        torch.atleast_1d(f(*x, **settings)) for f, x in [(ours, head), (theirs, exact_head)]
    )
    actual, exact = ([x] if torch.is_tensor(x) else x for x in (actual, exact))
    assert actual[0].dtype == torch.promote_types(dtype, torch.float32)
    assert_near(actual, exact, dtype)
    upstream = [torch.randn_like(x) * factor for x in actual]
    grads = torch.autograd.grad(actual, [x for x in head if x.requires_grad], upstream)
    leaves = [x for x in exact_head if x.requires_grad]
    assert_near(grads, torch.autograd.grad(exact, leaves, [x.double() for x in upstream]), dtype)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy(reduction, device, dtype):
    for settings in {}, {"label_smoothing": 0.3, "scale": 0.5, "softcap": 2.0}, {"scale": -1.5}:
        head = make_head(device, dtype)
        check(ops.linear_cross_entropy, plain_loss, head, reduction=reduction, **settings)


def test_log_probs_and_entropy(device, dtype):
    for settings in {}, {"scale": 1.3, "softcap": 3.0}:
        check(ops.linear_log_probs, plain_log_probs, make_head(device, dtype), **settings)
    check(ops.linear_log_probs, plain_log_probs, make_head(device, dtype, [5], classes=9001)[:3])


@pytest.mark.parametrize("rows", [[], [1], [0], [2, 0, 3], [70]], ids=str)
def test_shapes(rows, device):
    for width, classes in (1, 2), (300, 5), (0, 3):
        hidden, weight, target, bias = make_head(device, rows=rows, width=width, classes=classes)
        head = hidden, weight, target.clamp(min=0), bias
        check(ops.linear_cross_entropy, plain_loss, head, reduction="sum")
        check(ops.linear_cross_entropy, plain_loss, head, reduction="none")


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_layouts(layout, device):
    head = [
        layout(x.detach()).requires_grad_(x.requires_grad) for x in make_head(device, rows=[21])
    ]
    check(ops.linear_log_probs, plain_log_probs, head)


@pytest.mark.parametrize("is_native", [False, True])
def test_either_matmul_of_the_cpu(is_native, monkeypatch):
    monkeypatch.setattr(products, "_native_is_faster", lambda _: is_native)
    check(ops.linear_log_probs, plain_log_probs, make_head("cpu", width=37, classes=9001))


def test_a_cpu_that_multiplies_bfloat16(monkeypatch):
    monkeypatch.setattr(products, "cpu_multiplies", lambda dtype: dtype == torch.bfloat16)
    check(ops.linear_log_probs, plain_log_probs, make_head("cpu", torch.bfloat16))


@pytest.mark.parametrize(("frozen", "matmuls"), [([], 3), ([1], 2), ([0], 2), ([0, 1], 1)])
def test_a_frozen_input_costs_no_matmul(frozen, matmuls, device, monkeypatch):
    calls = []
    monkeypatch.setattr(
        sweep, "multiply_into", lambda *given: calls.append(products.multiply_into(*given))
    )
    hidden, weight, target, _ = make_head(device, rows=[1])
    head = [x.requires_grad_(at not in frozen) for at, x in enumerate([hidden, weight])]
    if matmuls == 1:
        ops.linear_cross_entropy(*head, target.abs())
    else:
        check(ops.linear_cross_entropy, plain_loss, [*head, target.abs()])
    assert len(calls) == matmuls


def test_a_second_backward_with_another_scale(device):
    head = make_head(device)
    loss = ops.linear_cross_entropy(*head)
    expected = torch.autograd.grad(plain_loss(*head), head[:2])
    scales = 3.0, 0.0, -0.5
    found = [torch.autograd.grad(loss * scale, head[:2], retain_graph=True) for scale in scales]
    torch.testing.assert_close(found, [[x * scale for x in expected] for scale in scales])


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_float16_keeps_the_gradients_of_unlikely_classes(reduction, device):
    """Their probabilities are below float16's range. A scaled loss must bring them back."""
    hidden = torch.ones(8, 1, device=device).half()
    weight = torch.tensor([[0.0], [-17.0], [0.0]], device=device).half().requires_grad_()
    loss = ops.linear_cross_entropy(hidden, weight, hidden[:, 0].long() * 2, reduction=reduction)
    (loss.mean() * 65536).backward()
    assert weight.grad[1].item() == pytest.approx(65536 * torch.e**-17 / 2, rel=5e-3)


def test_the_weights_gradient_is_summed_in_float32(device, monkeypatch):
    monkeypatch.setattr(sweep, "_MOST_ROWS", {"cpu": 1, "cuda": 1})
    hidden = torch.ones(400, 8, device=device).bfloat16()
    weight = torch.zeros(2, 8, device=device).bfloat16().requires_grad_()
    ops.linear_cross_entropy(hidden, weight, hidden[:, 0].long(), reduction="sum").backward()
    assert weight.grad[:, 0].tolist() == [200, -200]


@pytest.mark.parametrize("lower", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(lower, device):
    hidden, weight, target, bias = make_head(device)
    for given in hidden, hidden.to(lower):
        with torch.autocast(device, lower):
            loss = ops.linear_cross_entropy(given, weight, target, bias)
        exact = plain_loss(hidden, weight, target, bias)
        assert loss.dtype == torch.float32
        actual, expected = ([x, *torch.autograd.grad(x, (hidden, weight))] for x in (loss, exact))
        assert_near(actual, expected, lower)


def test_ignored_rows_give_nothing_whatever_they_hold(device):
    hidden, weight, target, bias = make_head(device)
    spoiled = hidden.where(target[..., None] != -100, torch.nan)
    upstream = torch.where(target != -100, 1.0, torch.inf)
    results = ops.linear_log_probs(spoiled, weight, target, bias)
    expected = plain_log_probs(hidden, weight, target, bias)
    torch.testing.assert_close(
        [*results, *torch.autograd.grad(results, (hidden, weight), [upstream] * 2)],
        [*expected, *torch.autograd.grad(sum(expected).sum(), (hidden, weight))],
        rtol=1e-4,
        atol=1e-5,
    )


def test_ignored_rows_in_the_kernel(device, dtype):
    """On the CPU they are left out before it. Columns past the classes are not touched."""
    products = torch.full([3, 70], 2.0, device=device, dtype=dtype)
    target = torch.tensor([7, 1, 7], device=device)
    upstream = torch.ones(3, 2, device=device, dtype=torch.float64)
    results = ops._head_rows_(products, 64, target, upstream, 7, 0.0, 1.0, None)
    assert results[::2].tolist() == [[0, 0]] * 2
    assert results[1].tolist() == pytest.approx([-4.158883, 4.158883])
    assert products[:, [0, 1, 64]].tolist() == [[0, 0, 2], [-1 / 64, 63 / 64, 2], [0, 0, 2]]


def test_every_row_ignored(device):
    hidden, weight, target, _ = make_head(device)
    target.fill_(-100)
    mean = ops.linear_cross_entropy(hidden, weight, target)
    total = ops.linear_cross_entropy(hidden, weight, target, reduction="sum")
    assert mean.isnan()
    assert total == 0
    for loss in mean, total / 0:
        assert not any(grad.any() for grad in torch.autograd.grad(loss, (hidden, weight)))


def test_masked_classes_and_huge_logits(device):
    hidden, weight, target, bias = make_head(device, classes=3000)
    with torch.no_grad():
        bias[:2500] = -torch.inf
    head = hidden, weight, target.clamp(min=2500), bias
    check(ops.linear_log_probs, plain_log_probs, head)
    log_prob, entropy = ops.linear_log_probs(hidden * 1e12, weight, head[2], scale=0.7)
    assert log_prob.isfinite().all()
    assert not entropy.any()


def test_nan_reaches_the_loss(device):
    hidden, weight, target, _ = make_head(device)
    weight.detach()[5, 0] = torch.nan
    assert ops.linear_cross_entropy(hidden, weight, target, softcap=5.0).isnan()


def test_tied_inputs_have_right_second_derivatives():
    def loss(table):
        return ops.linear_cross_entropy(table[:3].sin(), table, torch.tensor([1, -100, 3]))

    table = torch.randn(4, 3, dtype=torch.float64, requires_grad=True)
    plain, tracked = (
        torch.autograd.grad(loss(table), table, create_graph=x) for x in (False, True)
    )
    torch.testing.assert_close(tracked, plain)
    assert torch.autograd.gradgradcheck(loss, [table])


@pytest.mark.parametrize("label", [-1, 131, 2**32])
def test_a_target_out_of_range_raises(label):
    hidden, weight, target, _ = make_head("cpu", rows=[9])
    target[7] = label
    for op in ops.linear_cross_entropy, ops.linear_log_probs:
        with pytest.raises(RuntimeError, match=f"holds {label} at position 7, .* 131 classes"):
            op(hidden, weight, target)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": torch.ones(19, 131)}, r"weight: \[19, 131\]"),
        ({"target": torch.ones(7, 3).long()}, r"target: \[7, 3\]"),
        ({"bias": torch.ones(1)}, r"bias: \[1\]"),
        ({"target": torch.ones(3, 7)}, "as int64"),
        ({"bias": torch.ones(131).double()}, "one floating type"),
        ({"bias": torch.ones(131, device="meta")}, "one device"),
        ({"reduction": "max"}, "'reduction' is 'max'"),
        ({"label_smoothing": -0.1}, "'label_smoothing'"),
        ({"softcap": 0.0}, "'softcap' is 0.0"),
        ({"scale": torch.nan}, "'scale' is nan"),
        ({"scale": torch.ones((), requires_grad=True)}, "derivative would be lost"),
    ],
)
def test_mistakes_raise(change, message):
    arguments = dict(zip(["hidden", "weight", "target", "bias"], make_head("cpu"), strict=True))
    with pytest.raises(RuntimeError, match=f"linear_cross_entropy: .*{message}"):
        ops.linear_cross_entropy(**arguments | change)
