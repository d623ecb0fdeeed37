import pytest
import torch

from library.checks import LAYOUTS, REFERENCES, SPECIAL_VALUES, assert_matches, check
from opbridge import ops


def test_widths(randn):
    for width in [3, 7, 8, 16, 31, 64, 100, 520, 1027, 4096, 5120, 8192, 8200, 20_001]:
        check("rms_norm", randn(5, width), randn(width))


def test_ranks_and_row_counts(randn):
    for shape in [(24,), (2, 3, 4, 24), (1031, 64), (700, 129), (300, 8200)]:
        check("rms_norm", randn(*shape), randn(shape[-1]), 0.25)


def test_one_column(randn):
    check("rms_norm", randn(9, 1), randn(1), 0.5, scale=4)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_layouts(layout, randn):
    for width in [37, 64]:
        check("rms_norm", randn(3, 5, width), randn(width), layout=layout)


def test_empty(randn):
    for shape in [(0, 5), (2, 0, 64), (3, 0)]:
        check("rms_norm", randn(*shape), randn(shape[-1]))


@pytest.mark.parametrize("value", SPECIAL_VALUES[:3])
def test_nan_and_infinity(value, randn):
    for width in [19, 64, 8200]:
        x = randn(3, width)
        x[1, 5] = value
        check("rms_norm", x, randn(width))


def test_a_row_of_zeros(randn):
    x = randn(3, 19)
    x[1] = 0
    check("rms_norm", x, randn(19), 1e-4)
    check("rms_norm", x, randn(19), 0.0)


def test_squares_do_not_overflow_float16(device):
    x = torch.full((2, 100), 6e4, device=device, dtype=torch.float16)
    check("rms_norm", x, x.new_ones(100), gradients=0)


def test_long_sums_do_not_drift(device):
    wide = torch.full((1, 3_000_001), 1.1, device=device)
    check("rms_norm", wide, torch.ones_like(wide[0]), gradients=0)

    tall = torch.ones(1_000_000, 2, device=device)
    weight = torch.ones(2, device=device, requires_grad=True)
    ops.rms_norm(tall, weight, 0.0).backward(torch.full_like(tall, 0.1))
    torch.testing.assert_close(weight.grad, torch.full_like(weight, 1e5), rtol=2e-6, atol=0)


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_weight_gradient_is_repeatable(threads, set_threads, device):
    set_threads(threads)
    x, upstream = torch.randn(2, 3000, 130, device=device)
    weight = torch.randn(130, device=device)
    check("rms_norm", x, weight)
    first, *later = (ops.rms_norm_backward(upstream, x, weight, 1e-6)[1] for _ in range(5))
    assert all(torch.equal(first, again) for again in later)


MIXED = [(torch.bfloat16, torch.float32), (torch.float16, torch.float32)]
MIXED += [pair[::-1] for pair in MIXED]


@pytest.mark.parametrize(("of_x", "of_weight"), MIXED, ids=str)
def test_a_weight_of_another_dtype_and_an_offset(of_x, of_weight, device):
    for shape in (5, 24), (5, 25), (2, 8200), (2, 8201):
        x, weight = torch.randn(shape, device=device), torch.randn(shape[1], device=device) / 100
        check("rms_norm", x.to(of_x), weight.to(of_weight), 1e-6, 1.0)


def test_autocast_widens_both(device):
    x, weight = torch.randn(3, 8, device=device).bfloat16(), torch.randn(8, device=device)
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(ops.rms_norm(x, weight), ops.rms_norm(x.float(), weight))
        assert ops.rms_norm(x, weight.bfloat16()).dtype == torch.bfloat16


@pytest.mark.parametrize("shape", [(0, 8), (70, 24), (3, 25), (2, 8200)], ids=str)
@pytest.mark.parametrize("used", [[0, 1], [0], [1]], ids=str)
def test_a_fused_residual(shape, used, randn):
    inputs = [x.requires_grad_() for x in (randn(*shape), randn(*shape), randn(shape[1]))]
    results = ops.add_rms_norm(*inputs, 1e-5, 0.5)
    assert torch.equal(results[1], inputs[0] + inputs[1])
    assert torch.equal(results[0], ops.rms_norm(results[1], inputs[2], 1e-5, 0.5))

    total, weight = (x.detach().double().requires_grad_() for x in (results[1], inputs[2]))
    exact = REFERENCES["rms_norm"](total, weight, 1e-5, 0.5), total * 1
    upstream = [randn(*shape) for _ in used]
    actual = torch.autograd.grad([results[i] for i in used], inputs, upstream)
    expected = torch.autograd.grad(
        [exact[i] for i in used],
        (total, total, weight),
        [x.double() for x in upstream],
        materialize_grads=True,
    )
    for grad, exact_grad in zip(actual, expected, strict=True):
        assert_matches(grad, exact_grad)
