"""A row's result has the same bits in any batch. Reinforcement learning relies on it."""

import pytest
import torch

from opbridge import ops


def assert_rows_stand_alone(op, rows, shared=()):
    """`rows` are sliced, and their gradients compared too. The last is the upstream gradient."""

    def run(part):
        *inputs, upstream = (x[part].clone().requires_grad_() for x in rows)
        result = op(*inputs, *shared)
        return result, *torch.autograd.grad(result, inputs, upstream)

    whole = run(slice(None))
    for part in slice(0, 1), slice(38, 39), slice(5, 7), slice(3, 36):
        for actual, expected in zip(run(part), whole, strict=True):
            assert torch.equal(actual, expected[part])


@pytest.mark.parametrize("width", [5, 64, 1027])
def test_norms_and_swiglu(width, randn):
    rows, weight = [randn(39, width) for _ in range(3)], [randn(width)]
    assert_rows_stand_alone(ops.rms_norm, rows[1:], weight)
    assert_rows_stand_alone(lambda *inputs: ops.add_rms_norm(*inputs)[0], rows, weight)
    assert_rows_stand_alone(ops.swiglu, rows)


@pytest.mark.parametrize("approximate", ["none", "tanh"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_geglu(approximate, randn):
    for width in 5, 64, 1027:
        assert_rows_stand_alone(ops.geglu, [randn(39, width) for _ in range(3)], [approximate])
