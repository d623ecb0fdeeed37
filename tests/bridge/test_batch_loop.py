"""vmap over ops that are not @rowwise, which must act as one call on all the items would."""

import pytest
import torch
from torch.func import grad, vmap
from torch.testing import assert_close

from support import allocated_bytes, compiled, leaf


def adding(op):
    return lambda total, x: op(total, x) or total


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_inputs_are_read_before_any_item_is_written(corners, wrap):
    def add_first_row(x):
        vmap(adding(corners.add_), (0, None))(x, x[0])

    def add_row_above(x):
        vmap(adding(corners.add_))(x[1:], x[:-1])

    def add_transpose(x):
        vmap(vmap(adding(corners.add_)))(x, x.t())

    start = torch.arange(1.0, 10).view(3, 3)
    above = torch.cat([torch.zeros(1, 3), start[:-1]])
    for function, added in (
        (add_first_row, start[0]),
        (add_row_above, above),
        (add_transpose, start.t()),
    ):
        x = start.clone()
        wrap(function)(x)
        assert_close(x, start + added)


def test_tensors_that_lie_apart_are_not_copied(corners):
    total, x = torch.zeros(2, 4, 16)
    assert allocated_bytes(lambda: vmap(adding(corners.add_))(total, x)) == 0


def test_writes_that_meet_across_items_are_refused(corners):
    x = torch.zeros(3, 2)
    with pytest.raises(RuntimeError, match="its elements share memory"):
        vmap(adding(corners.add_))(x[0].expand(3, 2), torch.ones(3, 2))
    with pytest.raises(RuntimeError, match="'a' and 'b' are both written"):
        vmap(lambda a, b: corners.add_to_both_(torch.ones(2), a, b) or a)(x[1:], x[:-1])
    assert not x.any()


def test_writing_from_an_input_that_requires_grad(corners):
    x, total, tally = leaf(3, 2), torch.ones(2, 3), torch.ones(3, 2)
    assert vmap(corners.fetch_and_add_, (1, 0))(total, x).tolist() == [[1, 1]] * 3
    vmap(adding(corners.tally_))(tally, x)
    assert_close((total.t(), tally), (x + 1, x + 1))
    assert not tally.requires_grad
    with pytest.raises(RuntimeError, match="a derivative through 'total'"):
        total.sum().backward()


def test_writing_under_nested_transforms(corners):
    def run(x):
        total = torch.ones_like(x)
        vmap(vmap(adding(corners.add_)))(total, x)
        return x.sum(), total

    x = torch.randn(2, 3, 4)
    assert_close(grad(run, has_aux=True)(x), (torch.ones_like(x), x + 1))
    with pytest.raises(RuntimeError, match="a derivative through 'total'"):
        grad(lambda x: run(x)[1].sum())(x)


def test_a_tensor_that_requires_grad_is_not_written(corners):
    total = leaf(3, 2) * 0
    with pytest.raises(RuntimeError, match="'total' requires grad"):
        vmap(adding(corners.add_))(total, torch.ones(3, 2))
    assert not total.any()


def test_the_backward_allocates_in_proportion_to_the_batch(calculus):
    x = leaf(100, 16)
    loss = vmap(calculus.cube)(x).sum()
    assert allocated_bytes(loss.backward) < 5 * x.nbytes
    assert_close(x.grad, 3 * x.detach() ** 2)


def test_no_items_give_gradients_of_zero(calculus):
    x, biases = leaf(2, 3), leaf(0, 3)
    y = vmap(calculus.affine, (None, 0))(x, biases)
    assert y.shape == (0, 2, 3)
    assert_close(torch.autograd.grad(y.sum(), (x, biases)), (0 * x, biases))
    assert vmap(grad(calculus.cube))(torch.ones(0)).shape == (0,)
    assert grad(lambda x: vmap(vmap(calculus.cube))(x).sum())(torch.ones(2, 0)).shape == (2, 0)
    slope, y = vmap(calculus.fixed_slope)(biases)
    assert (slope.requires_grad, y.requires_grad) == (False, True)
