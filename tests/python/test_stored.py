"""What the first release wrote. These files are never made again."""

import platform

import pytest
import torch

import opbridge
from support import ROOT, fresh_namespace

DATA = ROOT / "tests/python/data"

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="they hold x86-64 code")


def test_a_module_of_abi_1_1():
    lib = opbridge.load(DATA / "abi_1_1_x86_64.so", namespace=fresh_namespace())
    x = torch.randn(4, 3, requires_grad=True)
    torch.testing.assert_close(lib.softplus(x), torch.nn.functional.softplus(x))
    torch.testing.assert_close(torch.autograd.grad(lib.softplus(x).sum(), x)[0], x.sigmoid())


def test_pickles_of_version_1():
    dense, tanh, exported, vadd = torch.load(DATA / "version_1_x86_64.pt", weights_only=False)
    x = torch.ones(4, 3)
    assert dense(x, scale=2)["y"].tolist() == [[6, 24]] * 4
    assert dense.state_dict()["weight"].tolist() == [[0, 1, 2], [3, 4, 5]]
    torch.testing.assert_close(tanh(x), x.tanh())
    assert exported(x[0]).tolist() == [20, 40, 60]
    assert vadd is opbridge.ops.vadd


def test_a_pickle_of_another_version_is_refused(monkeypatch):
    monkeypatch.setattr("opbridge._graph._PICKLE_VERSION", 0)
    with pytest.raises(RuntimeError, match="has version 1, but this opbridge reads version 0"):
        torch.load(DATA / "version_1_x86_64.pt", weights_only=False)
