"""torch.func and autocast."""

import pytest
import torch
from torch.func import grad, jacrev, vmap
from torch.testing import assert_close

pytestmark = pytest.mark.filterwarnings("error:There is a performance drop")


def kernel_calls(name, work):
    with torch.profiler.profile() as profile:
        work()
    events = [event for event in profile.events() if event.name == name]
    return sum(all(child.name != name for child in event.cpu_children) for event in events)


@pytest.mark.parametrize("op", ["square", "kept"])
def test_per_sample_gradients(calculus, op):
    assert vmap(grad(getattr(calculus, op)))(torch.tensor([1.0, 2, 3])).tolist() == [2, 4, 6]


def test_jacobians_and_nested_gradients(calculus):
    x = torch.tensor([1.0, 2.0])
    assert jacrev(calculus.cube)(x).tolist() == [[3, 0], [0, 12]]
    assert grad(grad(calculus.cube))(torch.tensor(3.0)).item() == 18
    with pytest.raises(RuntimeError, match="a derivative through 'slope'"):
        grad(grad(calculus.kept))(torch.tensor(3.0))


def test_gradient_of_a_vmap(calculus):
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    vmap(calculus.kept)(x).sum().backward()
    assert x.grad.tolist() == [2, 4]


def test_batched_cotangents(calculus):
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    (rows,) = torch.autograd.grad(calculus.square(x), x, torch.eye(2), is_grads_batched=True)
    assert rows.tolist() == [[2, 0], [0, 4]]


@pytest.mark.parametrize(
    ("shapes", "in_dims"),
    [
        ([(5, 3), (5, 3)], (0, 0)),
        ([(3, 5), (2, 3)], (1, None)),
        ([(5,), (5, 2, 3)], (0, 0)),
        ([(5, 5), (5,)], (None, 0)),
        ([(0, 3), (3,)], (0, None)),
    ],
)
def test_vmap_with_broadcasting(calculus, shapes, in_dims):
    inputs = [torch.randn(shape) for shape in shapes]
    assert_close(vmap(calculus.mul, in_dims)(*inputs), vmap(torch.mul, in_dims)(*inputs))


def test_nested_vmap_passes_through_a_level_that_batches_nothing(calculus):
    a, b = torch.randn(3), torch.randn(4)
    result = vmap(lambda x: vmap(lambda y: calculus.mul(calculus.square(x), y))(b))(a)
    assert_close(result, torch.outer(a * a, b))


def test_rowwise_is_one_call_and_the_rest_loop(calculus):
    x, biases = torch.randn(5, 2, 3), torch.randn(5, 3)
    shared = vmap(calculus.affine, (0, None))
    assert_close(shared(x, biases[0]), 2 * x + biases[0])
    assert_close(vmap(calculus.affine)(x, biases), 2 * x + biases[:, None])
    assert kernel_calls("calculus::affine", lambda: shared(x, biases[0])) == 1
    assert kernel_calls("calculus::affine", lambda: vmap(calculus.affine)(x, biases)) == 5
    assert kernel_calls("calculus::cube", lambda: vmap(calculus.cube)(x)) == 5


def test_per_sample_gradients_of_a_shared_weight(calculus):
    loss = lambda bias, x: calculus.affine(x, bias).square().sum()  # noqa: E731
    bias, x = torch.randn(3), torch.randn(4, 2, 3)
    assert_close(vmap(grad(loss), (None, 0))(bias, x), (2 * (2 * x + bias)).sum(1))


def test_the_batch_axis_is_not_taken_for_a_named_one(calculus):
    with pytest.raises(RuntimeError, match="must have rank 1 or more"):
        vmap(calculus.affine)(torch.ones(3))


def test_vmap_over_nothing(layouts):
    assert vmap(layouts.column_sum)(torch.ones(0, 2, 3)).shape == (0, 3)


@pytest.mark.parametrize("op", ["accumulate_", "tally_"])
def test_vmap_writes_in_place(calculus, op):
    def add(total, x):
        getattr(calculus, op)(total, x)
        return total

    totals = torch.zeros(2, 3)
    vmap(add, (1, None))(totals, torch.tensor([1.0, 2.0]))
    assert totals.tolist() == [[1] * 3, [2] * 3]
    with pytest.raises(RuntimeError, match="'total' is written in place but is not batched"):
        vmap(add, (None, 0))(torch.zeros(3), totals)


def test_functionalize_refuses_a_write(layouts):
    with pytest.raises(RuntimeError, match="layouts::add_one_"):
        torch.func.functionalize(layouts.add_one_)(torch.zeros(2))


@pytest.mark.parametrize("backward_inside", [False, True])
def test_both_passes_run_in_bfloat16(calculus, backward_inside):
    x = torch.ones(1, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        y = calculus.lowered(x)
    with torch.autocast("cpu", torch.float16, enabled=backward_inside):
        y.backward(torch.full_like(y, 2**20))
    assert (y.dtype, y.item()) == (torch.bfloat16, 8)
    assert (x.grad.dtype, x.grad.item()) == (torch.float32, 8 * 2**20)


def test_autocast_policies(calculus):
    low, full = torch.ones(1).bfloat16(), torch.ones(1)
    with torch.autocast("cpu", torch.bfloat16):
        assert calculus.raised(low).dtype == torch.float32
        assert calculus.lowered(full.double()).dtype == torch.float64
        assert calculus.mul(low, full).dtype == torch.float32
        assert calculus.mul(low, low).dtype == torch.bfloat16
        assert calculus.per_item(low, 1).dtype == torch.float32
        calculus.accumulate_(full, low)
        with pytest.raises(RuntimeError, match="Cast one of them"):
            calculus.accumulate_(low, full)
    assert (full.item(), low.item()) == (2, 1)
    with pytest.raises(RuntimeError, match="'b' is float32, but T is bfloat16"):
        calculus.mul(low, full)


@pytest.mark.parametrize("in_dims", [(0, None), (0, 0)], ids=["one_call", "loop"])
def test_autocast_under_vmap(calculus, in_dims):
    x, biases = torch.randn(4, 3).bfloat16(), torch.randn(4, 3)
    bias = biases[0] if in_dims[1] is None else biases
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(vmap(calculus.affine, in_dims)(x, bias), 2 * x.float() + bias)
        assert vmap(calculus.lowered)(torch.ones(0, 3)).dtype == torch.bfloat16


@pytest.mark.parametrize("op", ["add_", "tally_"])
@pytest.mark.parametrize("part", [lambda total: total, lambda total: total[:]])
def test_grad_refuses_a_write_to_a_captured_tensor(corners, op, part):
    total = torch.ones(2)

    def loss(x, total):
        y = x * total
        getattr(corners, op)(part(total), torch.ones(2))
        return y.sum()

    with pytest.raises(RuntimeError, match="'total' is written in place, but comes from outside"):
        grad(lambda x: loss(x, total))(torch.ones(2))
    assert total.tolist() == [1, 1]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        grad(loss)(torch.ones(2), total)


def test_grad_writes_a_tensor_that_is_passed_in(corners):
    def loss(x, total, op):
        op(total, x)
        return (x * total).sum()

    x, total = torch.tensor([1.0, 2.0]), torch.ones(2)
    assert grad(loss)(x, total, corners.tally_).tolist() == total.tolist() == [2, 3]
    with pytest.raises(RuntimeError, match="a derivative through 'total'"):
        grad(loss)(x, total, corners.add_)
