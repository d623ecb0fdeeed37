"""Seeded random functions of tensors, with broadcasts, views, mixed dtypes and shared values."""

import random

import torch
import torch.nn.functional as F

UNARY = [torch.tanh, torch.sigmoid, torch.neg, torch.abs, F.relu, F.silu, F.gelu, torch.sin]
UNARY += [lambda x: x * 0.5 + 1, lambda x: (x * x + 1).rsqrt(), lambda x: x.clamp(-1, 2).exp()]
BINARY = [torch.add, torch.sub, torch.mul, lambda a, b: a / (b * b + 1)]
BINARY += [lambda a, b: torch.where(a > 0.123, b, a)]
EXTENTS = [1, 2, 3, 5, 16, 17, 33, 70]


def view_of(rng, x):
    axis, other = rng.randrange(x.dim()), rng.randrange(x.dim())
    return rng.choice(
        [
            lambda: x.transpose(axis, other),
            lambda: x.transpose(axis, other).contiguous(),
            lambda: x.flip(axis),
            lambda: x.movedim(axis, 0)[::2].movedim(0, axis),
            lambda: x.movedim(axis, 0)[1:].movedim(0, axis) if x.shape[axis] > 2 else x,
            lambda: x.unsqueeze(axis) if x.dim() < 4 else x.flatten(0, 1),
            lambda: x.flatten() if x.dim() > 1 else x.expand(3, -1),
            lambda: x.select(axis, 0) if x.shape[axis] else x,
        ]
    )()


def reduction_of(rng, x):
    axes = rng.sample(range(x.dim()), rng.randint(1, x.dim()))
    keep = rng.random() < 0.6
    choices = [lambda: x.sum(axes, keep) * 0.01, lambda: x.softmax(axes[0])]
    if x.numel():
        choices += [
            lambda: x.mean(axes, keep),
            lambda: x - x.mean(axes, True),
            lambda: x + x.detach().amax(axes, True) * 0.5,
            lambda: F.layer_norm(x, x.shape[-1:], eps=0.1),
        ]
    return rng.choice(choices)()


def pair_up(rng, x, values):
    def fits(y):
        return all(
            a == b or a == 1 or b == 1 for a, b in zip(x.shape[::-1], y.shape[::-1], strict=False)
        )

    partners = [y for y in values if fits(y) and x.numel() * y.numel() < 2e9]
    small = [y for y in partners if torch.broadcast_shapes(x.shape, y.shape).numel() < 50_000]
    return rng.choice(BINARY)(x, rng.choice(small or [x]))


def _step(rng, values, counts):
    x = rng.choice(values[-3:] if rng.random() < 0.7 else values)
    draw = rng.random()
    if draw < 0.2 or (x.dim() == 0 and draw > 0.6):
        return rng.choice(UNARY)(x)
    if draw < 0.5:
        return pair_up(rng, x, values)
    if draw < 0.6:
        return rng.choice(
            [x.double, x.float, lambda: x + (counts % 3 > 0), lambda: x * (counts + 1).sum().sign()]
        )()
    if draw < 0.78:
        return view_of(rng, x)
    if draw < 0.95 or x.dim() not in (2, 3) or x.shape[-2] > 100:
        return reduction_of(rng, x)
    return x @ x.mT * 0.05


def random_graph(seed, steps=12):
    """A function that returns a list, and its inputs. The last of those holds integers."""
    rng = random.Random(seed)
    shape = [rng.choice(EXTENTS + [0] * (seed % 7 == 0)) for _ in range(rng.randint(1, 3))]
    generator = torch.Generator().manual_seed(seed)
    shapes = [shape, [rng.choice([1, size]) for size in shape], shape[-1:]]
    inputs = [torch.randn(each, generator=generator) for each in shapes]
    inputs.append(
        torch.randn(shape[::-1], generator=generator).permute(*reversed(range(len(shape))))
    )
    inputs.append(torch.randint(9, [1], generator=generator))

    def function(*inputs):
        rng = random.Random(seed)
        *values, counts = inputs
        for _ in range(steps):
            values.append(_step(rng, values, counts))
        return values[-2:] + rng.sample(values, 2)

    return function, inputs
