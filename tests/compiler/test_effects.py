"""Calls that matter for more than their results, and results that are more than tensors."""

import pytest
import torch
from torch.testing import assert_close

import opbridge
from support import fresh_namespace


@pytest.mark.parametrize("op", [torch.linalg.inv, torch.linalg.cholesky])
def test_linalg_raises_as_in_eager(through, op):
    net = through(lambda a: op(a) + 1, torch.eye(2))
    assert_close(net(torch.eye(2)), torch.eye(2) + 1)
    with pytest.raises(torch.linalg.LinAlgError):
        net(torch.zeros(2, 2))


def test_a_saved_graph_still_raises(tmp_path):
    opbridge.compile(torch.linalg.inv, torch.eye(2)).save(tmp_path / "net.opb")
    with pytest.raises(torch.linalg.LinAlgError):
        opbridge.load_graph(tmp_path / "net.opb")(torch.zeros(2, 2))


@pytest.mark.parametrize("count", [0, 1, 2])
def test_effects_happen_once_each_and_in_order(through, count):
    seen = []

    def results(x):
        return [None, x + 1, (x + 1, x + 2)][count]

    schema = f"(Tensor x) -> ({', '.join(['Tensor'] * count)})"
    note = torch.library.custom_op(
        f"{fresh_namespace()}::note",
        lambda x: seen.append(x.item()) or results(x),
        mutates_args=(),
        schema=schema,
    )
    note.register_fake(results)
    note.register_effect(torch._library.effects.EffectType.ORDERED)

    def function(x):
        note(x * 3), note(x), note(x)
        return note(x * 2), x + 5

    net = through(function, torch.ones(()))
    seen.clear()
    assert_close(net(torch.ones(())), (results(torch.tensor(2.0)), torch.tensor(6.0)))
    assert seen == [3, 1, 1, 2]


def test_results_beside_lists(through):
    library = torch.library.Library(space := fresh_namespace(), "DEF")
    library.define("mixed(Tensor x) -> (Tensor[], Tensor, Tensor[], Tensor)")
    library.impl("mixed", lambda x: ([x + 1, x + 2], x + 3, [], x + 4), "CompositeExplicitAutograd")
    mixed, x = getattr(torch.ops, space).mixed, torch.zeros(())
    assert through(lambda x: mixed(x)[1] * 10 + mixed(x)[3], x)(x).item() == 34
    assert through(lambda x: mixed(x)[0][1] * 10 + mixed(x)[3], x)(x).item() == 24
