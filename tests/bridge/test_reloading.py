"""A rebuilt module takes over, and nothing stale survives it."""

import shutil

import pytest
import torch

import opbridge
from support import built_module, fresh_namespace, run_python

VERSIONED = "tests/bridge/modules/versioned.cpp"


@pytest.fixture
def load(tmp_path):
    """Overwrites one file in place with each build, and loads it into one namespace."""
    namespace = fresh_namespace()

    def load_build(*flags):
        shutil.copyfile(built_module(VERSIONED, *flags), tmp_path / "module.so")
        return opbridge.load(tmp_path / "module.so", namespace=namespace)

    return load_build


def one():
    return torch.ones(1, requires_grad=True)


def test_loading_twice_is_harmless(load):
    x = one()
    y = load().scale(x)
    load()
    y.backward()
    assert x.grad.item() == 2


def test_old_handles_run_the_new_code(load):
    lib = load()
    packet = getattr(torch.ops, lib.scale._overload.namespace).scale
    assert lib.scale(one()).item() == 2
    load("-DFACTOR=3")
    assert (lib.scale(one()).item(), packet(one()).item()) == (3, 3)
    assert load().scale(one()).item() == 2


@pytest.mark.parametrize("compiled", [False, True])
def test_a_pending_backward_does_not_mix_kernels(load, compiled):
    op = load().scale
    run = torch.compile(op, backend="aot_eager", fullgraph=True) if compiled else op
    x = one()
    pending = run(x)
    load("-DFACTOR=3")
    with pytest.raises(RuntimeError, match="reloaded after this"):
        pending.backward()
    run(x).backward()
    assert x.grad.item() == 3


def test_a_changed_schema_needs_a_new_namespace(load):
    lib = load()
    with pytest.raises(RuntimeError, match="under a new namespace"):
        load("-DFACTOR=3", "-DREWIRED")
    assert lib.scale(one()).item() == 2


def test_an_op_that_was_dropped_says_so(load):
    old = load("-DEXTRA")
    assert not hasattr(load(), "extra")
    with pytest.raises(RuntimeError, match="no longer has this op"):
        old.extra(one())
    load("-DEXTRA")
    assert old.extra(one()).item() == 2


def test_unrelated_modules_share_a_namespace(load):
    first = load()
    second = opbridge.load(
        built_module("tests/kernels/modules/plain.c"),
        namespace=first.scale._overload.namespace,
        ops={"vadd": "(a: T[...], b: T[...]) -> (c: T[...])"},
    )
    assert second.vadd(first.scale(torch.ones(1)), torch.ones(1)).item() == 3


def test_the_disk_cache_serves_no_stale_backward(tmp_path):
    # The hardest case: the plugin alone, a tag of the user's own, and another thread.
    program = """
        import sys, threading, torch
        torch.ops.load_library(sys.argv[1])
        torch.ops.opbridge.load_module(sys.argv[2], "cached")

        def work():
            torch.compiler.config.cache_key_tag = "mine"
            x = torch.full([1], 10.0, requires_grad=True)
            y = torch.compile(lambda v: torch.ops.cached.scale(v), fullgraph=True)(x)
            y.backward()
            hits = torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"]
            print(y.item(), x.grad.item(), hits)

        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
        """

    def run(*flags):
        module = built_module(VERSIONED, *flags)
        return run_python(program, opbridge.plugin_path(), module, TORCHINDUCTOR_CACHE_DIR=tmp_path)

    assert run() == "20.0 2.0 0"
    assert run("-DFACTOR=3") == "30.0 3.0 1", "kernels are not in the graph, so it is reused"
    assert run("-DFACTOR=3", "-DREWIRED") == "30.0 30.0 0"
