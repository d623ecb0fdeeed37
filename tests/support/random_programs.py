"""Seeded random programs that write in place, slice by their sizes and mix in Python's numbers.

Every step has one right answer in floating point, so a program is compared with eager mode bit for
bit. Only its last result comes from an op that may round differently.
"""

import math
import random

import torch
import torch.nn.functional as F

from support.differential import Case

NUMBERS = [0.1, 0.7, -0.3, 1.37, 2, -1]
DTYPES = [
    torch.float32,
    torch.float32,
    torch.bfloat16,
    torch.bfloat16,
    torch.float16,
    torch.float64,
]


def whole(x):
    """Small integers, whose sums are exact in any order."""
    return (x * 2).clamp(-3, 3).round()


#: Each takes two tensors, an axis of the first and a number.
ARITHMETIC = [
    lambda x, y, axis, c: x + c,
    lambda x, y, axis, c: c - x,
    lambda x, y, axis, c: (c - x).relu(),
    lambda x, y, axis, c: x * c,
    lambda x, y, axis, c: x / c,
    lambda x, y, axis, c: x - torch.tensor(c),
    lambda x, y, axis, c: torch.tensor(c) * x,
    lambda x, y, axis, c: x.clamp(max=c),
    lambda x, y, axis, c: F.threshold(x, c, 0.5),
    lambda x, y, axis, c: F.leaky_relu(x, c),
    lambda x, y, axis, c: x + y,
    lambda x, y, axis, c: (x * y).clamp(-9, 9),
    lambda x, y, axis, c: torch.where(x > c, y, x),
    lambda x, y, axis, c: x.float() - x.shape[axis],
    lambda x, y, axis, c: (whole(x).float() * 9).exp2().log2().ceil(),
    lambda x, y, axis, c: whole(x).sum(axis, keepdim=c > 0),
    lambda x, y, axis, c: x.amax(axis, keepdim=True) - x,
    lambda x, y, axis, c: (whole(x) @ whole(x).mT).clamp(-9, 9),
    lambda x, y, axis, c: torch.cat([x, x * c], axis),
    lambda x, y, axis, c: x.flip(axis),
]
BY_SIZE = [
    lambda x, y, axis, c: x[: max(1, len_of(x) // 4)],
    lambda x, y, axis, c: x[max(1, len_of(x) // 3) :],
    lambda x, y, axis, c: x[..., :: max(1, x.shape[-1] // 3)],
    lambda x, y, axis, c: x[..., -2:],
    lambda x, y, axis, c: x[:2],
    lambda x, y, axis, c: x[1:],
    lambda x, y, axis, c: x[-1],
    lambda x, y, axis, c: x[..., : math.floor(x.shape[-1] * 0.6)],
    lambda x, y, axis, c: x[: math.ceil(len_of(x) / 2)],
    lambda x, y, axis, c: x.detach().topk(max(1, x.shape[axis] // 4), axis).values,
    lambda x, y, axis, c: x.squeeze(axis),
    lambda x, y, axis, c: x.tile(2),
    lambda x, y, axis, c: x - c if x.shape[axis] > 1 else x * c,
    lambda x, y, axis, c: x + 1 if x.numel() else x.new_ones(3),
]
VIEWS_OR_COPIES = [
    lambda x, y, axis, c: x.contiguous(),
    lambda x, y, axis, c: x.reshape(-1),
    lambda x, y, axis, c: x.flatten(),
    lambda x, y, axis, c: x.transpose(axis, -1),
    lambda x, y, axis, c: x.unsqueeze(axis),
    lambda x, y, axis, c: x.clone(),
]
WRITES = [
    lambda x, y, axis, c: x.add_(c),
    lambda x, y, axis, c: x.mul_(c),
    lambda x, y, axis, c: x.relu_(),
    lambda x, y, axis, c: x.sub_(y * 2),
    lambda x, y, axis, c: x.copy_(y + c),
    lambda x, y, axis, c: x[..., :1].fill_(c),
    lambda x, y, axis, c: x.masked_fill_(x > c, 0),
]
ENDINGS = [
    lambda x, y, axis, c: x.var(axis),
    lambda x, y, axis, c: x.mean(axis),
    lambda x, y, axis, c: x.softmax(axis),
    lambda x, y, axis, c: x.logsumexp(axis),
    lambda x, y, axis, c: F.layer_norm(x, x.shape[-1:], eps=0.5),
    lambda x, y, axis, c: F.group_norm(x[..., None], 1, torch.ones(x.shape[1]), eps=0.5),
    lambda x, y, axis, c: F.batch_norm(x, None, None, torch.ones(x.shape[1]), None, True, eps=0.5),
    lambda x, y, axis, c: x.tanh(),
]
LAYOUTS = [
    lambda x: x,
    lambda x: x,
    lambda x: x.t().contiguous().t(),
    lambda x: torch.cat([x, x], -1)[..., : x.shape[-1]],
    lambda x: torch.cat([x, x])[len(x) :],
    lambda x: x[:1].expand_as(x),
]


def len_of(x):
    """`len` would fix the size."""
    return x.shape[0]


def _input_maker(seed, sizes, dtype, layouts, is_aliased, needs_gradient):
    def make():
        generator = torch.Generator().manual_seed(seed)
        pool = torch.tensor([*NUMBERS, *torch.randn(9, generator=generator).tolist()]).to(dtype)
        x, y, row = (
            pool[torch.randint(len(pool), shape, generator=generator)]
            for shape in (sizes, sizes, sizes[1:])
        )
        x, y = layouts[0](x), layouts[1](y)
        return x, x.view_as(x) if is_aliased else y, row.requires_grad_(needs_gradient)

    return make


def _run(steps, inputs):
    values = list(inputs)
    for op, first, second, axis, number in steps:
        values.append(op(values[first], values[second], axis, number))
    return values


def _choose_steps(rng, make_inputs, count):
    """Those that eager mode takes for the example."""
    steps = []
    kinds = [ARITHMETIC] * 3 + [BY_SIZE] * 3 + [VIEWS_OR_COPIES] * 2 + [WRITES] * 2
    values = make_inputs()
    while len(steps) <= count:
        first = rng.randrange(len(values)) if rng.random() < 0.4 else len(values) - 1
        op = rng.choice(ENDINGS if len(steps) == count else rng.choice(kinds))
        axis = rng.randrange(max(values[first].dim(), 1))
        step = op, first, rng.randrange(len(values)), axis, rng.choice(NUMBERS)
        try:
            longer = _run([*steps, step], make_inputs())
        except (RuntimeError, IndexError, ValueError):
            continue
        if longer[-1].numel() < 5000:
            steps, values = [*steps, step], longer
    return steps


def random_program(seed):
    """A case, and the entry that it is for."""
    rng = random.Random(seed)
    entry, varies = rng.choice(["compile", "backend"]), rng.random() < 0.4
    sizes = rng.sample([4, 5, 9, 12, 17] + [0, 1] * (not varies), 2)
    dtype, layouts = rng.choice(DTYPES), rng.choices(LAYOUTS, k=2)
    traits = rng.random() < 0.15, entry == "backend" and rng.random() < 0.3
    calls = [_input_maker(seed, sizes, dtype, layouts, *traits)]
    steps = _choose_steps(rng, calls[0], rng.randint(2, 7))
    kept = [-1, -2, rng.randrange(len(steps) + 2)]

    axes = rng.choice([[0], [1]] * 3 + [[0, 1]]) if varies else []
    # The backend compiles again for each new kind of call, so it gets few.
    for lengths in [[0, 1, 1], [1], [2, 3], [3, 20]][-1 if entry == "backend" else 0 :] * varies:
        other = [rng.choice(lengths) if at in axes else size for at, size in enumerate(sizes)]
        calls.append(_input_maker(seed, other, dtype, layouts, *traits))
    if entry == "compile":
        calls.append(_input_maker(seed, sizes, dtype, rng.choices(LAYOUTS, k=2), *traits))

    def program(*inputs):
        torch.broadcast_tensors(*inputs)  # Tells a tracer which sizes are equal.
        values = _run(steps, inputs)
        return [values[at] for at in kept]

    return Case(
        program,
        calls,
        varying=[axes, axes, [0] * (1 in axes)] if varies else None,
        autocast=rng.random() < 0.2,
        tolerance=lambda number, dtype: Case.tolerance(number, dtype) if number == 0 else 0,
        refusals="shares? memory|lies otherwise in memory",
    ), entry
