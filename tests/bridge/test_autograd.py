"""Gradients are right, or they raise. They are never silently missing."""

import gc
import weakref

import pytest
import torch
from torch.autograd import forward_ad, grad, gradcheck, gradgradcheck
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint


def leaf(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def values(*numbers):
    return torch.tensor(numbers, dtype=torch.float32, requires_grad=True)


@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        ("square", [(2, 3)]),
        ("square", [()]),
        ("kept", [(4,)]),
        ("square_and_slope", [(3,)]),
        ("mul", [(2, 1, 3), (4, 1)]),
        ("mul", [(), (3,)]),
        ("affine", [(2, 4, 3), (3,)]),
        ("affine", [(3,)]),
    ],
)
def test_gradcheck(calculus, op, shapes):
    assert gradcheck(getattr(calculus, op), [leaf(*shape) for shape in shapes])


def test_strided_gradients(calculus):
    x = values([1, 2], [3, 4])
    assert grad(calculus.square(x).sum(), x)[0].tolist() == [[2, 4], [6, 8]]
    wide = torch.cat([calculus.square(x), torch.ones(2, 1)], dim=1)
    loss = (wide * torch.tensor([[1, 2, 5], [3, 4, 6]])).sum()
    assert grad(loss, x)[0].tolist() == [[2, 8], [18, 32]]


def test_empty_gradients(calculus):
    x, bias = leaf(0, 5), leaf(5)
    calculus.affine(x, bias).sum().backward()
    assert x.grad.shape == (0, 5)
    assert bias.grad.tolist() == [0] * 5


def test_second_derivative(calculus):
    x = values(3)
    (first,) = grad(calculus.cube(x), x, create_graph=True)
    assert (first.item(), grad(first, x)[0].item()) == (27, 18)
    assert gradgradcheck(calculus.cube, [leaf(2, 2)])


def test_undeclared_second_derivative_raises(calculus):
    x = values(3)
    (first,) = grad(calculus.square(x), x, create_graph=True)
    with pytest.raises(RuntimeError, match="Declare square_backward_backward"):
        grad(first + x, x)


def test_derivative_through_a_saved_output_raises(calculus):
    x = values(3)
    (first,) = grad(calculus.kept(x), x, create_graph=True)
    assert first.item() == 6
    with pytest.raises(RuntimeError, match="calculus::kept: a derivative through 'slope'"):
        grad(first + x, x)


def test_an_op_without_a_backward_raises(calculus):
    x = values(1, 2)
    loss = (calculus.no_rule(x) + x).sum()
    with pytest.raises(RuntimeError, match=r"calculus::no_rule: .* has no backward"):
        loss.backward()


def test_an_undeclared_gradient_raises_only_when_needed(calculus):
    a, b = values(2), values(5)
    assert grad(calculus.half_wired(a, b), a)[0].item() == 5
    with pytest.raises(RuntimeError, match="does not return grad_b"):
        calculus.half_wired(a, b).backward()


def test_nograd(calculus):
    a, b = values(2), values(5)
    calculus.mask(a, b).backward()
    assert (a.grad.item(), b.grad) == (5, None)
    assert not calculus.mask(a.detach(), b).requires_grad
    assert [output.requires_grad for output in calculus.fixed_slope(a)] == [False, True]


def test_a_gradient_that_did_not_arrive_is_zeros_or_null(calculus):
    x = values(3)
    slope, y = calculus.square_and_slope(x)
    assert grad(slope, x, retain_graph=True)[0].item() == 2
    assert grad(y, x)[0].item() == 6


def test_an_optional_gradient_exists_exactly_when_its_input_does(calculus):
    x = torch.ones(2, 3)
    assert calculus.affine_backward(x, 1.0, None)[1] is None
    assert calculus.affine_backward(x, 1.0, x[0])[1].tolist() == [2, 2, 2]


def test_forward_mode_raises(calculus):
    x = torch.ones(2)
    with pytest.raises(RuntimeError, match="calculus::square: forward-mode"):
        torch.func.jvp(calculus.square, (x,), (x,))
    with (
        forward_ad.dual_level(),
        torch.no_grad(),
        pytest.raises(RuntimeError, match="forward-mode"),
    ):
        calculus.square(forward_ad.make_dual(x, x))


def test_a_write_bumps_the_version(layouts):
    y = values(1, 2).exp()
    with torch.no_grad():
        layouts.add_one_(y)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_what_we_saved_is_checked_for_writes(calculus):
    x = values(1) * 1
    y = calculus.square(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


def test_writing_a_tensor_that_requires_grad_is_refused(layouts):
    x = values(1)
    for target in (x, x * 1):
        with pytest.raises(RuntimeError, match="'x' requires grad, and is written in place"):
            layouts.add_one_(target)


@pytest.mark.parametrize("part", [lambda total: total, lambda total: total[:]])
def test_a_gradient_through_a_write_raises(calculus, part):
    x, total = values(1, 2), torch.zeros(2)
    calculus.accumulate_(part(total), x)
    assert total.tolist() == [1, 2]
    with pytest.raises(RuntimeError, match="a derivative through 'total'"):
        (total + x).sum().backward()


def test_a_nograd_write_stays_out_of_the_graph(calculus):
    total = torch.zeros(1)
    for _ in range(2):
        calculus.tally_(total, values(2))
    assert (total.item(), total.requires_grad) == (4, False)


def test_inference_mode(layouts, calculus):
    with torch.inference_mode():
        x = calculus.kept(values(3))
        layouts.add_one_(x)
    assert x.item() == 10
    with pytest.raises(RuntimeError, match="Inplace update to inference tensor"):
        layouts.add_one_(x)


def test_only_what_the_backward_names_is_saved(calculus):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.item()) or t, lambda t: t
    ):
        calculus.kept(values(5))
    assert saved == [10]


@pytest.mark.parametrize("run_backward", [False, True])
def test_saved_tensors_are_freed(calculus, run_backward):
    x = values(1, 2) * 1
    storage = StorageWeakRef(x.untyped_storage())
    y = calculus.square(x)
    del x
    assert not storage.expired()
    if run_backward:
        y.sum().backward()
    else:
        del y
    assert storage.expired()


def test_a_saved_output_makes_no_cycle(calculus):
    x = values(1)
    alive = weakref.ref(x)
    calculus.kept(x)
    del x
    gc.collect()
    assert alive() is None


def test_a_second_backward_needs_retain_graph(calculus):
    y = calculus.square(values(1))
    y.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        y.backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(calculus, reentrant):
    x = values(2)
    checkpoint(lambda v: calculus.kept(calculus.square(v)), x, use_reentrant=reentrant).backward()
    assert x.grad.item() == 32


@pytest.mark.skipif(
    not hasattr(torch.autograd.graph, "node_creation_hook"), reason="this PyTorch has no such hook"
)
def test_node_creation_hooks_fire(calculus):
    names = []
    with torch.autograd.graph.node_creation_hook(lambda node: names.append(node.name())):
        calculus.square(values(1))
    assert "calculus::square_backward" in names
