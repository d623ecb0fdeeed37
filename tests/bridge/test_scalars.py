"""Scalar parameters take what those of PyTorch's own functions take."""

import decimal
import enum
import fractions

import numpy as np
import pytest
import torch

from support import compiled


class Level(enum.IntEnum):
    LOW = 1


VALUES = [
    *(1, True, 1.0, 2.7, None, "1", 1j, Level.LOW, decimal.Decimal(1), fractions.Fraction(1)),
    *(np.int32(1), np.float32(2.7), np.True_, np.array(1), np.array([1]), np.array(2.7)),
    *map(torch.tensor, (1, [1], [1, 1], 2.7, [2.7], True)),
    torch.nn.Parameter(torch.tensor(1.0)),
]

#: For each parameter of `echo`, its place in the result and a function with one of the same type.
PEERS = {
    "count": (0, lambda value: torch.ones(4).narrow(0, 0, value)),
    "real": (1, lambda value: torch.layer_norm(torch.ones(2), [2], None, None, value)),
    "flag": (2, lambda value: torch.dropout(torch.ones(2), 0.5, value)),
}


def is_taken(call, value):
    try:
        call(value)
    except (TypeError, RuntimeError):
        return False
    return True


@pytest.mark.parametrize("name", PEERS)
def test_each_route_takes_what_pytorch_takes(layouts, name):
    place, peer = PEERS[name]
    x, before = torch.zeros(1), [0, 0.0][:place]
    for op in layouts.echo, torch.ops.layouts.echo, torch.ops.layouts.echo.default:
        for value in VALUES:
            if is_taken(peer, value):
                assert op(x, **{name: value})[place].item() == float(value)
                continue
            with pytest.raises(RuntimeError, match=f"layouts::echo: '{name}' takes"):
                op(x, **{name: value})
            with pytest.raises(RuntimeError, match=f"layouts::echo: '{name}' takes"):
                op(x, *before, value)


def test_optional_scalars_and_ops_with_an_rng_are_checked(interfaces):
    x = torch.ones(2)
    assert torch.ops.interfaces.total([x], "sum", None).item() == 2
    with pytest.raises(RuntimeError, match="'first' takes int"):
        interfaces.total([x], "sum", torch.tensor(0.5))
    with pytest.raises(RuntimeError, match="'p' takes float"):
        interfaces.dropout(x, torch.tensor(0.5, requires_grad=True))


def test_a_derivative_is_never_dropped_with_a_float(corners):
    x, factor = torch.ones(2), torch.tensor(3.0)

    def scaled(factor):
        return corners.scale(x, factor).sum()

    def inner_gradient(factor):
        return torch.func.grad(lambda x, held: corners.scale(x, held).sum())(x, factor).sum()

    for call in [
        lambda: torch.func.grad(scaled)(factor),
        lambda: torch.func.grad(inner_gradient)(factor),
        lambda: torch.func.jvp(scaled, (factor,), (factor,)),
        lambda: compiled(scaled, "eager")(torch.nn.Parameter(factor)),
    ]:
        with pytest.raises(RuntimeError, match="derivative would be lost"):
            call()


def test_tracers_may_pass_their_symbols(corners):
    x = torch.ones(3)
    assert torch.fx.symbolic_trace(lambda x, k: corners.scale(x, k))(x, 2).tolist() == [2] * 3
    assert compiled(lambda x: corners.scale(x, len(x) / 2), dynamic=True)(x).tolist() == [1.5] * 3
    scaled = torch.compile(lambda x, factor: corners.scale(x, factor), backend="aot_eager")
    assert [scaled(x, torch.tensor(factor))[0].item() for factor in (2.0, 3.0)] == [2, 3]


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_still_finds_the_op(corners):
    def double(x):
        return torch.ops.corners.scale(x, 2.0)

    assert torch.jit._script.script(double)(torch.ones(1)).item() == 2
