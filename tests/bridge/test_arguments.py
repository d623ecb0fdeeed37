"""What a kernel is given, whatever the caller's tensors look like."""

import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st


def test_transposed_input(layouts):
    x = torch.arange(6.0).view(2, 3)
    assert layouts.add_one(x.t()).tolist() == [[1, 4], [2, 5], [3, 6]]


def test_writing_one_column_leaves_the_rest(layouts):
    x = torch.zeros(2, 3)
    assert layouts.add_one_(x[:, 1]) is None
    assert x.tolist() == [[0, 1, 0], [0, 1, 0]]


@pytest.mark.parametrize("stride", [1, 9, 500])
def test_an_axis_of_one_needs_no_copy(layouts, stride):
    x = torch.arange(9.0).as_strided((1, 9), (stride, 1))
    assert layouts.address(x).item() == x.data_ptr()
    assert layouts.describe(x).tolist() == [x.data_ptr(), 1, 9, 1]
    assert layouts.add_one(x).tolist() == [list(range(1, 10))]


@pytest.mark.parametrize("op", ["double64", "double1024"])
def test_offset_view_is_aligned(layouts, op):
    for _ in range(8):
        assert getattr(layouts, op)(torch.arange(65.0)[1:]).tolist() == list(range(2, 130, 2))


def test_strided_kernel_reads_in_place_when_the_rows_flatten(layouts):
    x = torch.zeros(4, 6, 10)[:, ::2, 1::3]
    assert layouts.describe(x).tolist() == [x.data_ptr(), 12, 20, 3]


def test_strided_kernel_gets_a_copy_when_they_do_not(layouts):
    x = torch.zeros(4, 6, 10)[:, :5]
    where, *layout = layouts.describe(x).tolist()
    assert where != x.data_ptr()
    assert layout == [20, 10, 1]


def test_empty_tensors(layouts):
    assert layouts.add_one(torch.empty(0, 5)).shape == (0, 5)
    assert layouts.column_sum(torch.empty(0, 5)).tolist() == [0] * 5
    assert layouts.failing(torch.empty(0), 0).shape == (0,), "nothing to write, so no call"


@pytest.mark.parametrize(("dtype", "expected"), [(torch.bool, True), (torch.uint8, False)])
def test_zero_dim_picks_its_own_dtype(layouts, dtype, expected):
    result = layouts.is_bool(torch.tensor(1, dtype=dtype))
    assert result.shape == ()
    assert result.item() is expected


def test_more_than_two_to_the_31_elements(layouts):
    x = torch.zeros(2**31 + 8, dtype=torch.uint8)
    layouts.add_one_(x)
    assert x[-8:].tolist() == [1] * 8
    x[-1] = 41
    far_apart = x.as_strided((2,), (2**31 + 7,))
    assert layouts.strided_add_one(far_apart).tolist() == [2, 42]
    assert layouts.add_one(far_apart).tolist() == [2, 42]


@pytest.mark.parametrize(
    ("op", "shape", "rank", "first_axis"),
    [
        ("exact_or_flat", (2, 3, 4), 3, 2),
        ("exact_or_flat", (2, 3), 1, 6),
        ("exact_or_flat", (), 1, 1),
        ("padded", (2, 3), 3, 1),
        ("padded", (2, 3, 4, 5), 5, 1),
    ],
)
def test_look_up_order(layouts, op, shape, rank, first_axis):
    assert getattr(layouts, op)(torch.zeros(shape)).tolist() == [rank, first_axis]


def test_lazy_views_are_resolved(layouts):
    assert layouts.add_one(torch._neg_view(torch.tensor([3.0]))).item() == -2
    assert layouts.add_one(torch._efficientzerotensor(1)).item() == 1


def test_a_lazy_clone_is_not_written_through(layouts):
    x = torch.zeros(16)
    clone = torch._lazy_clone(x)
    layouts.add_one_(clone)
    assert (x.sum(), clone.sum()) == (0, 16)


def test_an_input_that_overlaps_a_mut_is_read_first(layouts):
    x = torch.arange(4.0)
    layouts.reverse_into(x, x)
    assert x.tolist() == [3, 2, 1, 0]


def test_interleaved_muts_and_a_broadcast_input(layouts):
    both = torch.zeros(3, 2)
    layouts.fill_two(both[:, 0], both[:, 1], torch.tensor(1.0))
    assert both.tolist() == [[1, 2]] * 3


def test_ambiguous_writes_are_refused(layouts):
    x = torch.zeros(4)
    with pytest.raises(RuntimeError, match="'a' and 'b' are both written"):
        layouts.fill_two(x[:3], x[1:], torch.ones(3))
    with pytest.raises(RuntimeError, match="its elements share memory"):
        layouts.add_one_(x.expand(2, 4))
    with pytest.raises(RuntimeError, match=r"'a' has shape \[4\].*cannot broadcast to \[2, 4\]"):
        layouts.fill_two(x, torch.zeros(2, 4), x)
    assert not x.any()


def test_zeros_outputs_are_cleared(layouts):
    for _ in range(3):
        assert layouts.histogram(torch.tensor([1, 1, 3]), 5).tolist() == [0, 2, 0, 1, 0]


def test_solved_extents(layouts):
    assert layouts.evens(torch.arange(5.0)).tolist() == [0, 2, 4]


def test_scalars_and_defaults(layouts):
    x = torch.zeros(1)
    for echo in (layouts.echo, torch.ops.layouts.echo):
        assert echo(x).tolist() == [-3, 0.5, 1]
        assert echo(x, 2**40, 2, False).tolist() == [2**40, 2, 0]
        assert echo(flag=False, x=x, real=1e-300).tolist() == [-3, 1e-300, 0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda lib: lib.evens(torch.zeros(4)), "'x' has shape [4], but no whole D makes 2*D+1"),
        (lambda lib: lib.column_sum(torch.zeros(4)), "'x' has shape [4], but must have rank 2"),
        (lambda lib: lib.evens(torch.zeros(3).double()), "'x' is float64, but must be float32"),
        (lambda lib: lib.histogram(torch.zeros(0).long(), -1), "would have a negative extent"),
        (lambda lib: lib.is_bool(torch.zeros(2)), "no CPU kernel for x: float32 rank 1"),
        (lambda lib: lib.is_bool(torch.zeros(2)), "CPU x: uint8 rank 1, y: bool rank 1"),
        (lambda lib: lib.padded(torch.zeros([1] * 6)), "no CPU kernel for x: float32 rank 6"),
        (lambda lib: lib.add_one(torch.empty(1, dtype=torch.bits8)), "kernels cannot take"),
        (
            lambda lib: lib.reverse_into(torch.zeros(2), torch.zeros(2, device="meta")),
            "'source' is on meta, but 'target' is on cpu",
        ),
        (lambda lib: lib.failing(torch.zeros(1), 0), "failed: gave up after 3 tries"),
        (lambda lib: lib.failing(torch.zeros(1), 1), "not a std::exception"),
        (lambda lib: lib.failing(torch.zeros(1), 2), "the last range broke"),
        (lambda lib: lib.failing(torch.zeros(1), 3), "cannot allocate a workspace"),
    ],
)
def test_errors_name_the_op_and_leave_the_process_usable(layouts, call, message):
    with pytest.raises(RuntimeError, match=r"(?s)^layouts::\w+: .*" + re.escape(message)):
        call(layouts)
    assert layouts.add_one(torch.zeros(1)).item() == 1


@st.composite
def views(draw):
    shape = draw(st.lists(st.integers(0, 4), max_size=4))
    base = torch.rand([2 * size + 1 for size in shape])
    steps = [(draw(st.integers(0, 1)), draw(st.integers(1, 2))) for _ in shape]
    index = tuple(
        slice(at, at + size * by, by) for size, (at, by) in zip(shape, steps, strict=True)
    )
    order = draw(st.permutations(range(len(shape))))
    return base, lambda tensor: tensor[index].permute(order)


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(views())
def test_any_view_is_read_and_written_as_eager_would(layouts, case):
    base, view = case
    assert torch.equal(layouts.add_one(view(base)), view(base) + 1)

    ours, eager = base.clone(), base.clone()
    layouts.add_one_(view(ours))
    view(eager).add_(1)
    assert torch.equal(ours, eager)

    layouts.fill_two(view(ours), torch.zeros_like(view(base)), view(base))
    view(eager).add_(view(base))
    assert torch.equal(ours, eager)
