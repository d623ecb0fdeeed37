"""Lists of tensors of any shape, enumerations and optional scalars."""

import pytest
import torch
from torch.testing import assert_close

from support import allocated_bytes, compiled, leaf


def state():
    params = [torch.randn(3, 4).t(), torch.randn(()), torch.randn(0, 2), torch.randn(9)[1::2]]
    grads = [torch.randn(x.shape) for x in params]
    return params, grads, *([torch.zeros(x.shape) for x in params] for _ in range(2))


@pytest.mark.parametrize("backend", [None, "inductor"])
@pytest.mark.parametrize("clip", [None, 0.25])
def test_multi_tensor_adam(interfaces, backend, clip):
    params, grads, means, squares = state()
    twins = [x.clone() for x in params]
    optimizer = torch.optim.Adam(twins, lr=0.1)
    adam = compiled(interfaces.adam_, backend) if backend else interfaces.adam_
    for step in (1, 2):
        for twin, grad in zip(twins, grads, strict=True):
            twin.grad = grad.normal_().clamp(-(clip or 9), clip or 9)
        optimizer.step()
        adam(params, grads, means, squares, step, lr=0.1, clip=clip)
    assert_close(params, twins)


def test_opcheck_and_the_schema(interfaces):
    op = torch.ops.interfaces.adam_.default
    torch.library.opcheck(op, (*state(), 1))
    torch.library.opcheck(torch.ops.interfaces.total.default, (state()[0], "sum", 1))
    assert "[] params, Tensor[] grads" in str(op._schema)
    assert "float? clip=None" in str(op._schema)


def test_each_written_item_gets_a_new_version(interfaces):
    params, grads, means, squares = state()
    before = [x._version for x in params + grads]
    interfaces.adam_(params, grads, means, squares, 1)
    assert [x._version - old for x, old in zip(params + grads, before, strict=True)] == [1] * 4 + [
        0
    ] * 4


def test_thousands_of_slices_of_one_buffer_are_not_copied(interfaces):
    flat = torch.ones(4, 3000, 3)
    assert allocated_bytes(lambda: interfaces.adam_(*(list(part) for part in flat), 1)) < 1000
    assert (flat[0] < 1).all()


def test_items_that_share_memory(interfaces):
    x, y, z, other = torch.ones(4, 3)
    with pytest.raises(RuntimeError, match="'params' and 'params' are both written"):
        interfaces.adam_([x, x[2:]], [other, other[2:]], [y[:3], y[3:]], [z[:3], z[3:]], 1)
    means, squares = list(torch.zeros(2, 3)), list(torch.zeros(2, 3))
    interfaces.adam_([x, y], [other, x], means, squares, 1, 0.5)
    assert_close(means[1], torch.full([3], 0.1), msg="x is read as it was before the call")


@pytest.mark.parametrize(
    ("xs", "message"),
    [
        ([torch.ones(1), torch.ones(1).double()], "mixes float32 and float64"),
        ([torch.ones(1), torch.ones(1, device="meta")], "Move them to one device"),
        ([], "no tensor arguments"),
        ([1.0], "List\\[Tensor\\]"),
    ],
)
def test_bad_lists(interfaces, xs, message):
    with pytest.raises(RuntimeError, match=message):
        interfaces.total(xs)


def test_an_empty_list_beside_others(interfaces):
    with pytest.raises(RuntimeError, match="the list 'grads' is empty"):
        interfaces.adam_([torch.ones(1)], [], [], [], 1)


def test_a_gradient_through_a_list_raises(interfaces):
    loss = interfaces.total([torch.ones(2), leaf(2)])
    with pytest.raises(RuntimeError, match="interfaces::total: a gradient is needed"):
        loss.backward()
    with pytest.raises(RuntimeError, match="'params' requires grad"):
        interfaces.adam_([torch.ones(1), leaf(1)], *state()[1:], 1)


def test_vmap_and_autocast_reach_into_lists(interfaces):
    rows, shared = torch.arange(6.0).view(2, 3), torch.ones(4)
    assert torch.vmap(lambda x: interfaces.total((shared, x), "sum"), 1)(rows).tolist() == [
        7,
        9,
        11,
    ]
    with torch.autocast("cpu"):
        assert interfaces.total([shared.bfloat16(), shared]).dtype == torch.float32


def test_choices_and_optional_scalars(interfaces):
    xs = [torch.full([2, 2], 1.0), torch.tensor(6.0)]
    for total in interfaces.total, torch.ops.interfaces.total, compiled(interfaces.total):
        assert total(xs).item() == 2
        assert total(xs, "sum", None).item() == 10
        assert total(xs, reduction="sum", first=1).item() == 6
    for device in "cpu", "meta":
        with pytest.raises(RuntimeError, match='is "média", but must be one of mean, sum'):
            interfaces.total([torch.ones(1, device=device)], "média")
