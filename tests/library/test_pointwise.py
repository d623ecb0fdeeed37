"""vadd and swiglu."""

import pytest
import torch

from library.checks import LAYOUTS, SPECIAL_VALUES, assert_matches, check
from opbridge import ops
from support import allocated_bytes

each_op = pytest.mark.parametrize("name", ["vadd", "swiglu"])


@each_op
def test_every_rank_and_tail(name, randn):
    shapes = [(), (0,), (3, 0, 2), (1, 1), (2, 3, 1, 5), (2, 1, 3, 2, 7), (70_001,)]
    for shape in shapes + [(count,) for count in range(1, 35)]:
        check(name, randn(*shape), randn(*shape))


@each_op
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_layouts(name, layout, randn):
    for shape in [(1300,), (37, 1031), (3, 5, 64), (2, 3, 4, 17), (2, 3, 2, 3, 8)]:
        check(name, randn(*shape), randn(*shape), layout=layout)


@each_op
def test_nan_and_infinity(name, device, dtype):
    values = torch.tensor([*SPECIAL_VALUES, 1.5, -2, 60, -60], device=device, dtype=dtype)
    check(name, *torch.meshgrid(values, values, indexing="ij"))


def test_swiglu_saturates(device, dtype):
    gate = torch.tensor([-3e4, -200, 200, 3e4], device=device, dtype=dtype)
    check("swiglu", gate, torch.ones_like(gate) / 2)


def test_vadd_broadcasts_exactly(randn):
    for shapes in [
        [(5, 64), (64,)],
        [(5, 1), (1, 1031)],
        [(7, 64), (7, 1)],
        [(), (40_003,)],
        [(2, 1, 3, 1), (4, 1, 8)],
        [(2, 1, 3, 1, 2), (4, 1, 5, 1)],
        [(0, 5), (5,)],
    ]:
        a, b = (randn(*shape).requires_grad_() for shape in shapes)
        assert torch.equal(ops.vadd(a, b), a + b)
        upstream = torch.randint_like(a + b, -2, 3)
        torch.testing.assert_close(
            torch.autograd.grad(ops.vadd(a, b), (a, b), upstream),
            torch.autograd.grad(a + b, (a, b), upstream),
        )


def test_vadd_on_random_views(device):
    def pick(limit):
        return int(torch.randint(limit, ()))

    def view(shape):
        order = torch.randperm(len(shape)).tolist()
        sizes = [1 if pick(4) == 0 else size for size in shape]
        steps = [1 + pick(2) for _ in shape]
        whole = torch.randn([sizes[i] * steps[i] for i in order], device=device)
        whole = whole.permute([order.index(axis) for axis in range(len(shape))])
        return whole[tuple(slice(None, None, step) for step in steps)]

    for _ in range(300):
        shape = [1 + pick(8) for _ in range(1 + pick(5))]
        a, b = view(shape), view(shape)
        assert torch.equal(ops.vadd(a, b), a + b), (a.shape, a.stride(), b.shape, b.stride())


def test_swiglu_of_one_projection(randn):
    gate, up = randn(3, 5, 2 * 96).chunk(2, dim=-1)
    assert_matches(ops.swiglu(gate, up), torch.nn.functional.silu(gate.double()) * up.double())


def test_common_views_are_not_copied():
    x = torch.randn(4, 6, 8, 32)
    for other in [torch.randn(32), torch.randn(6, 1, 1), torch.randn(4, 1, 8, 32), x[0, 0, 0, 1]]:
        assert allocated_bytes(lambda other=other: ops.vadd(x, other)) == x.nbytes
    gate, up = x.chunk(2, dim=-1)
    assert allocated_bytes(lambda: ops.swiglu(gate, up)) == x.nbytes // 2


@pytest.mark.parametrize("approximate", ["none", "tanh"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_geglu(approximate, randn):
    check("geglu", randn(3, 37) * 3, randn(3, 37), approximate)
