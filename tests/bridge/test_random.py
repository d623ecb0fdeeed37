"""Ops that draw from PyTorch's generator."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from support import compiled


def test_a_seed_repeats_and_calls_differ(interfaces):
    x = torch.ones(40, 50)
    first, second = interfaces.dropout(x, 0.25), interfaces.dropout(x, p=0.25)
    torch.manual_seed(0)
    assert torch.equal(interfaces.dropout(x, 0.25), first)
    assert not torch.equal(first, second)
    assert (first == 0).float().mean().item() == pytest.approx(0.25, abs=0.04)
    assert "state" not in str(torch.ops.interfaces.dropout.default._schema)
    with torch.inference_mode():
        assert set(interfaces.dropout(x).unique().tolist()) == {0, 2}


def checkpointed(**options):
    return lambda function: lambda x: checkpoint(function, x, **options)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda function: function,
        checkpointed(use_reentrant=True),
        checkpointed(use_reentrant=False),
        compiled,
        lambda function: compiled(function, "inductor"),
        lambda function: compiled(checkpointed(use_reentrant=False)(function)),
    ],
    ids=["eager", "reentrant", "checkpoint", "aot", "inductor", "compiled_checkpoint"],
)
def test_two_calls_have_their_own_masks_and_the_backward_has_both(interfaces, wrap):
    function = wrap(lambda x: interfaces.dropout(x) + 2 * interfaces.dropout(x))
    x = torch.ones(20, 10).t().requires_grad_()
    y = function(x)
    y.sum().backward()
    assert set(y.unique().tolist()) == {0, 2, 4, 6}
    assert_close(x.grad, y)
    assert not torch.equal(function(x), y)


def test_vmap_randomness(interfaces):
    x = torch.ones(2, 100)
    assert torch.equal(*torch.vmap(interfaces.dropout, randomness="same")(x))
    assert not torch.equal(*torch.vmap(interfaces.dropout, randomness="different")(x))
    unbatched = torch.vmap(lambda row: row * interfaces.dropout(x[0]), randomness="different")
    assert not torch.equal(*unbatched(x))
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(interfaces.dropout)(x)


def test_an_exported_program_draws_on_each_run(interfaces):
    x = torch.ones(100)
    program = torch.export.export(torch.fx.symbolic_trace(lambda x: interfaces.dropout(x)), (x,))
    for module in program.module(), program.run_decompositions().module():
        assert not torch.equal(module(x), module(x))


@pytest.mark.parametrize(
    "wrap",
    [lambda op: op, compiled, lambda op: torch.vmap(op, randomness="different")],
    ids=["eager", "compiled", "vmap"],
)
def test_autocast_promotes_before_the_draw(corners, wrap):
    x, extra = torch.ones(2, 3).bfloat16(), torch.full([2, 3], 2.0**-12)
    with torch.autocast("cpu", torch.bfloat16):
        results = torch.stack([wrap(corners.add_if_odd)(x, extra) for _ in range(8)])
    assert results.unique().tolist() == [1, 1 + 2**-12]


def test_an_exported_program_promotes_too(corners):
    class Model(torch.nn.Module):
        @torch.autocast("cpu", torch.bfloat16)
        def forward(self, x, extra):
            return corners.add_if_odd(x, extra)

    inputs = torch.ones(2).bfloat16(), torch.zeros(2)
    program = torch.export.export(Model(), inputs).run_decompositions()
    assert_close(program.module()(*inputs), torch.ones(2))
