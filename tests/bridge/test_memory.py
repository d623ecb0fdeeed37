"""Tensors whose memory does not simply hold their values, and memory that kernels need aligned."""

import pytest
import torch

import opbridge
from support import allocated_bytes, built_module, compiled, fresh_namespace


def negated(*values):
    """Holds these values, with their negatives in memory."""
    return torch._neg_view(-torch.tensor(values))


def test_writing_negated_views(corners):
    a, b, c, d = (negated(1.0, 2.0) for _ in range(4))
    corners.add_(a, negated(10.0, 20.0))
    corners.add_to_both_(torch.ones(2), a, b)
    corners.add_to_all_([a, b, c], torch.ones(2))
    assert corners.fetch_and_add_(d, d).tolist() == [1, 2]
    assert [x.tolist() for x in (a, b, c, d)] == [[13, 24], [3, 4], [2, 3], [2, 4]]
    assert all(x.is_neg() and x._use_count() == 1 for x in (a, b, c, d))


def test_writing_a_conjugated_view(corners):
    z = torch.tensor([1 + 2j])
    corners.add_i_(z.conj())
    assert z.item() == 1 + 1j
    corners.add_(z.conj().imag, torch.full([1], 3.0))
    assert z.item() == 1 - 2j


def test_a_negated_view_still_overlaps_its_base(corners):
    x = torch.ones(2)
    with pytest.raises(RuntimeError, match="'a' and 'b' are both written"):
        corners.add_to_both_(torch.ones(2), x, torch._neg_view(x))


@pytest.mark.parametrize("wrap", [torch.vmap, compiled], ids=["vmap", "compile"])
def test_writing_a_negated_view_under_a_transform(corners, wrap):
    total = negated([1.0, 2.0])
    wrap(lambda total, x: corners.add_(total, x) or x + 1)(total, negated([10.0, 20.0]))
    assert total.tolist() == [[11, 22]]


def shrunk(x, size):
    x.untyped_storage().resize_(size)
    return x


@pytest.mark.parametrize(
    ("view", "needed"),
    [(lambda x: x[:4], 16), (lambda x: x[4:8], 32), (lambda x: x[1::3], 44)],
    ids=["compact", "offset", "strided"],
)
def test_a_storage_must_reach_the_last_element(corners, view, needed):
    assert corners.scale(shrunk(view(torch.ones(12)), needed), 2).tolist() == [2] * 4
    for size in 0, needed - 1:
        x = shrunk(view(torch.ones(12)), size)
        message = f"corners::.* needs {needed} bytes of its storage, which has {size}"
        with pytest.raises(RuntimeError, match=message):
            corners.scale(x, 2)
        with pytest.raises(RuntimeError, match=message):
            corners.add_to_all_([torch.ones(4), x], torch.ones(4))


def test_a_freed_storage_is_noticed_before_a_copy_and_in_a_backward(calculus):
    with torch.autocast("cpu"), pytest.raises(RuntimeError, match="'x' needs 16 bytes"):
        calculus.lowered(shrunk(torch.ones(4), 0))
    with pytest.raises(RuntimeError, match="'x' needs 8 bytes"):
        calculus.square(shrunk(negated(1.0, 2.0), 0))
    x = torch.ones(4, requires_grad=True) * 2
    y = calculus.square(x)
    shrunk(x, 0)
    with pytest.raises(RuntimeError, match="square_backward: 'x' needs 16 bytes"):
        y.sum().backward()


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_shapes_must_fit_in_64_bits(corners, calculus, device):
    def spread(*shape):
        return torch.ones((), device=device).expand(shape)

    rows = corners.count_rows(spread(2**31, 1, 1), spread(2**31, 1))
    assert rows.is_meta or rows.item() == 2**62
    for call in [
        lambda: corners.count_rows(spread(2**32, 1, 1), spread(2**32, 1)),
        lambda: corners.count_rows(spread(2**31, 1, 4), spread(2**31, 4)),
        lambda: corners.count_rows(spread(2**32, 1, 0), spread(2**32, 0)),
        lambda: calculus.mul(spread(2**32, 1), spread(2**32)),
    ]:
        with pytest.raises(RuntimeError, match=r"::\w+: .* does not fit in 64 bits"):
            call()


def test_an_output_past_64_bits_names_the_op(interfaces):
    with pytest.raises(RuntimeError, match=r"roi_align: 'y' would have shape .* 64 bits"):
        interfaces.roi_align(torch.ones(1, 1, 1, 1), torch.zeros(1, 5), 2**32, 2**32)


def multiply_of_old_tvm(decorator):
    signature = "(a: float32[N], b: float32[N]) -> (y: float32[N]) " + decorator
    module = built_module("tests/graph/modules/packed.c")
    return opbridge.load(module, namespace=fresh_namespace(), ops={"multiply": signature}).multiply


def starting_at(remainder, modulus):
    x = torch.arange(2048.0)
    first = (remainder - x.data_ptr()) % modulus // 4
    return x[first : first + 20]


@pytest.mark.parametrize(("decorator", "alignment"), [("", 128), ("@align(4096)", 4096)])
def test_outputs_are_allocated_aligned(decorator, alignment):
    multiply, x, results = multiply_of_old_tvm(decorator), starting_at(0, alignment), []
    assert allocated_bytes(lambda: results.extend(multiply(x, x) for _ in range(16))) == 16 * 80
    for y in results:
        assert (y.data_ptr() % alignment, y.storage_offset()) == (0, 0)
        assert torch.equal(torch._lazy_clone(y), x * x)
    assert torch.equal(results[0].resize_(100)[:20], x * x)


@pytest.mark.parametrize(("decorator", "tensors"), [("", 3), ("@align(64)", 1)])
def test_a_stated_alignment_outranks_the_guess(decorator, tensors):
    multiply, x = multiply_of_old_tvm(decorator), starting_at(64, 128)
    assert allocated_bytes(lambda: multiply(x, x)) == tensors * x.nbytes
    assert torch.equal(multiply(x, x), x * x)
