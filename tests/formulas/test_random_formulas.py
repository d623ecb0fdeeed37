"""Seeded random formulas agree with eager PyTorch up to their third derivatives."""

import random

import pytest
import torch
import torch.nn.functional as F

from support.formulas import assert_same_derivatives, doubles, formula

STEPS = [
    lambda a, b, k: a * b,
    lambda a, b, k: a + k * b,
    lambda a, b, k: a / (b * b + k),
    lambda a, b, k: (a - b).tanh(),
    lambda a, b, k: F.silu(a) - k,
    lambda a, b, k: (a * k).sin(),
    lambda a, b, k: (a * a + k).log(),
    lambda a, b, k: torch.where(a > k, a * a, b),
    lambda a, b, k: a.softmax(-1) * b,
    lambda a, b, k: a - b.mean(0, keepdim=True),
    lambda a, b, k: a * (b.square().sum(-1, keepdim=True) + k).rsqrt(),
    lambda a, b, k: a.flip(-1) * b.roll(1, 0),
    lambda a, b, k: torch.cat([a[:, 1:], b[:, :1]], 1),
    lambda a, b, k: (a @ b.t()).sigmoid() @ a / a.shape[0],
    lambda a, b, k: a * b.amax(1, keepdim=True),
]


def random_formula(seed):
    draw = random.Random(seed)
    plan = [(draw.choice(STEPS), draw.randrange(at + 2)) for at in range(5)]

    def function(x, w, k):
        values = [w.expand_as(x), x]
        for step, other in plan:
            values.append(step(values[-1], values[other], k))
        return values[-1]

    return function


@pytest.mark.parametrize("seed", range(6))
def test_three_derivatives(seed):
    function = random_formula(seed)
    op = formula("(x: T[N, D], w: T[D], k: float) -> (y: T[N, D])", function)
    for rows, columns, k in (3, 5, 0.7), (19, 4, 1.3):
        assert_same_derivatives(op, function, [doubles(rows, columns), doubles(columns), k], 3)
