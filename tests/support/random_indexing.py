"""Seeded random functions that move data and write in place, among pointwise ops and reductions."""

import random

import torch
import torch.nn.functional as F

from support.random_graphs import UNARY, pair_up, reduction_of, view_of

EXTENTS = [1, 2, 3, 4, 7, 8, 16, 19, 40]
MOST_ELEMENTS = 20_000


def _positions(rng, table, count, extent):
    """`count` of them, which come from an input so that nothing is folded."""
    start = rng.randrange(len(table) - count + 1)
    return table[start : start + count] % extent


def _distinct(rng, table, extent):
    count = rng.randint(1, min(extent, 5))
    return (table[rng.randrange(9)] + torch.arange(count, device=table.device)) % extent


def _window(rng, extent):
    start = rng.randrange(extent)
    end, step = rng.randint(start + 1, extent), rng.choice([1, 1, 1, 2, 3])
    return start - rng.choice([0, extent]), end, step


def _sliced(x, axis, start, end, step):
    return x[(slice(None),) * axis + (slice(start, end, step),)]


def _padded(rng, x, mode):
    count = rng.randint(1, min(x.dim(), 2))
    extents = [x.shape[-1 - at // 2] for at in range(2 * count)]
    if mode == "constant":
        return F.pad(x, [rng.randint(-((n - 1) // 2), 9) for n in extents], value=0.5)
    lifted = x.reshape(1, -1, *x.shape[-count:])
    return F.pad(lifted, [rng.randrange(n) for n in extents], mode=mode)[0]


def _resized(rng, x, mode):
    lifted = x.reshape(1, -1, x.shape[-1])
    return F.interpolate(lifted, size=x.shape[-1] * rng.choice([1, 2, 4]), mode=mode)[0]


def _two_indices(rng, x, table):
    key = [slice(None)] * x.dim()
    for axis, shape in zip(
        rng.sample(range(x.dim()), min(x.dim(), 2)), [(3, 1), (2,)], strict=False
    ):
        extent = x.shape[axis]
        key[axis] = (_positions(rng, table, shape[0], 2 * extent) - extent).view(shape)
    return x[tuple(key)]


def _gathered(rng, x, axis, table):
    shape = [5 if at == axis else rng.randint(1, n) for at, n in enumerate(x.shape)]
    picks = torch.arange(torch.Size(shape).numel(), device=x.device).view(shape) * 7 + table[0]
    return x.gather(axis, picks % x.shape[axis])


def _move(rng, x, table):
    axis = rng.randrange(x.dim())
    extent, window = x.shape[axis], _window(rng, x.shape[axis])
    part = _sliced(x, axis, *window)
    moves = [
        lambda: x + torch.arange(3, 3 + 2 * x.shape[-1], 2, device=x.device).sin(),
        lambda: x * torch.arange(x.shape[-1], dtype=x.dtype, device=x.device),
        lambda: torch.cat([-part, x, part.exp()][: rng.randint(2, 3)], axis),
        lambda: torch.stack([x, x.cos()], rng.randint(0, x.dim())),
        *(lambda mode=mode: _padded(rng, x, mode) for mode in ("constant", "reflect", "replicate")),
        lambda: x.flip(rng.sample(range(x.dim()), rng.randint(1, x.dim()))),
        lambda: x.roll([rng.randint(-50, 50), 1], [axis, -1]),
        lambda: x.repeat([rng.randint(1, 2) for _ in x.shape]),
        lambda: rng.choice([torch.tril, torch.triu])(torch.atleast_2d(x), rng.randint(-3, 3)),
        lambda: _sliced(x * 2, axis, *window),
        lambda: (
            _sliced(x.neg(), axis, 1, None, 1) - _sliced(x.neg(), axis, 0, -1, 1)
            if extent > 1
            else x
        ),
        lambda: x.slice_scatter(part + 1, axis, *window),
        lambda: x.select_scatter(x.amax(axis), axis, window[0]),
        lambda: F.embedding(_positions(rng, table, 6, len(x)).view(2, 3), x.reshape(len(x), -1)),
        lambda: _gathered(rng, x, axis, table),
        lambda: _two_indices(rng, x, table),
        lambda: x.index_select(axis, _positions(rng, table, rng.randint(1, 11), extent).int()),
        *(lambda mode=mode: _resized(rng, x, mode) for mode in ("nearest", "nearest-exact")),
        lambda: F.group_norm(torch.cat([x, x.sin()]).reshape(1, 2 * len(x), -1), len(x), eps=0.1)[
            0
        ],
        lambda: torch.atan2(x, x.flip(axis).abs() + 1) + (x * x + 1) ** (x.tanh() * 0.7),
        lambda: x + (table[0] - 50) // (table[1] + 1) + torch.fmod(table[2] - 50, 7),
    ]
    return rng.choice(moves)()


def _region(rng, state):
    """A view of up to three steps, with at least one axis."""
    for _ in range(rng.randrange(4)):
        axis = rng.randrange(state.dim())
        if rng.random() < 0.5 or state.dim() == 1:
            state = _sliced(state, axis, *_window(rng, state.shape[axis]))
        else:
            state = state.select(axis, -1) if rng.random() < 0.7 else state.transpose(0, axis)
    return state


def _like(rng, shape, values):
    """Something of this shape that depends on one of the values."""
    flat, count = rng.choice(values).flatten(), torch.Size(shape).numel()
    return (flat[:count].view(shape) if len(flat) >= count else flat.mean().expand(shape)).tanh()


def _write(rng, state, values, table):
    region = _region(rng, state)
    axis = rng.randrange(region.dim())
    places = _distinct(rng, table, region.shape[axis])
    shape = [len(places) if at == axis else n for at, n in enumerate(region.shape)]
    key = (slice(None),) * axis + (places - rng.choice([0, region.shape[axis]]),)
    writes = [
        lambda: region.copy_(_like(rng, region.shape, values)),
        lambda: region.copy_(region.flip(axis)),
        lambda: region.add_(_like(rng, region.shape[-1:], values), alpha=-0.1),
        lambda: region.mul_(0.9).addcmul_(region.tanh(), region.cos(), value=0.1),
        lambda: region.zero_(),
        lambda: region.index_copy_(axis, places, _like(rng, shape, values)),
        lambda: region.__setitem__(key, _like(rng, shape, values)),
        lambda: region.__setitem__(key, region.sum(axis, keepdim=True).tanh()),
        lambda: region.index_add_(axis, places, _like(rng, shape, values)),
    ]
    rng.choice(writes)()


def _step(rng, values, states, table):
    x = rng.choice(values[-3:] if rng.random() < 0.7 else values)
    x = torch.atleast_1d(x if x.numel() < MOST_ELEMENTS and x.dim() < 5 else values[0])
    draw = rng.random()
    if states and draw < 0.35:
        _write(rng, rng.choice(states), values, table)
        return _region(rng, rng.choice(states)).sin()
    if states and draw < 0.4:
        states.append(rng.choice([torch.zeros_like, torch.exp, torch.clone])(x.tanh()))
        return x
    if draw < 0.72:
        return _move(rng, x, table)
    if draw < 0.86:
        return rng.choice(UNARY)(x) if draw < 0.78 else pair_up(rng, x, values)
    return view_of(rng, x) if draw < 0.92 else reduction_of(rng, x)


def random_indexing(seed, writes, steps=10):
    """A function that returns a list of four, and its five inputs. The last holds integers.

    With ``writes``, it changes its third and fourth inputs in place.
    """
    rng = random.Random(seed)
    shape = [rng.choice(EXTENTS) for _ in range(rng.randint(1, 3))]
    generator = torch.Generator().manual_seed(seed)
    inputs = [torch.randn(each, generator=generator) for each in (shape, shape[-1:], shape)]
    inputs.append(torch.randn(5, 3, rng.choice(EXTENTS), generator=generator).transpose(0, 1))
    inputs.append(torch.randint(100, [20], generator=generator))

    def function(*inputs):
        rng = random.Random(seed)
        *values, table = inputs
        states = values[2:] if writes else []
        for _ in range(steps):
            values.append(_step(rng, values, states, table))
        return [values[-1], values[-2], rng.choice(values[4:]), (states or values)[-1].sum(0) * 0.1]

    return function, inputs
