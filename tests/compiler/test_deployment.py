"""Saved graphs, and the compile cache."""

import os
import pickle
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export import Dim

import opbridge
from opbridge._inspect import describe, dot, summary
from support import built_module, fresh_namespace, run_python
from support.compiler import steps

NO_COMPILER = {"CXX": "/nowhere/c++"}

#: Prints whether the graph runs fused, after checking what it gives.
RUN_SAVED = """
    import sys, warnings, torch, opbridge
    net = opbridge.load_graph(sys.argv[1])
    x, wanted = torch.load(sys.argv[2])
    torch.testing.assert_close(net(x), wanted)
    print("fused reduction" in net.explain())
"""


class Model(nn.Module):
    def __init__(self, op=torch.neg):
        super().__init__()
        self.op = op
        self.layer = nn.Linear(6, 20)
        self.mixer = nn.Parameter(torch.randn(20, 20).t())
        self.register_buffer("shift", torch.randn(20), persistent=False)
        self.constant = torch.randn(20)

    def forward(self, x):
        y = self.op(self.layer(x) @ self.mixer + self.shift)
        return {"y": (y * self.constant).softmax(-1), "rest": [x.cumsum(0), None]}


def saved(model, folder, **settings):
    net = opbridge.compile(model, torch.randn(3, 6), [{0: Dim.DYNAMIC}], **settings)
    net.save(folder / "net.opb")
    x = torch.randn(7, 6)
    with torch.no_grad():
        torch.save((x, model(x)), folder / "case.pt")
    return folder / "net.opb", folder / "case.pt"


def test_a_bundle_holds_users_modules_and_needs_no_compiler(tmp_path):
    lib = opbridge.load(built_module("examples/softplus/softplus.cpp"), namespace=fresh_namespace())
    files = saved(Model(lib.softplus), tmp_path, freeze=True)
    assert (
        run_python(RUN_SAVED, *files, OPBRIDGE_CACHE_DIR=tmp_path / "unused", **NO_COMPILER)
        == "True"
    )
    assert not (tmp_path / "unused").exists()


def test_a_loaded_graph_saves_and_pickles_again(tmp_path):
    model = Model(lambda y: opbridge.ops.swiglu(y, y))
    bundle, case = saved(model, tmp_path)
    opbridge.load_graph(bundle).save(bundle)
    net = pickle.loads(pickle.dumps(opbridge.load_graph(bundle)))
    x, wanted = torch.load(case)
    torch.testing.assert_close(net(x), wanted)
    torch.testing.assert_close(net.state_dict(), model.state_dict())
    assert net.mixer.stride() == model.mixer.stride()


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() == "DEFAULT", reason="no level to lose")
@pytest.mark.parametrize(("environment", "is_fused"), [({}, "True"), (NO_COMPILER, "False")])
def test_code_for_a_better_processor_is_not_run(tmp_path, environment, is_fused):
    cache = tmp_path / "cache"
    settings = environment | {"OPBRIDGE_MAX_CPU_LEVEL": 1, "OPBRIDGE_CACHE_DIR": cache}
    assert run_python(RUN_SAVED, *saved(Model(), tmp_path), **settings) == is_fused
    assert bool(list(cache.glob("*/*.so"))) == (is_fused == "True")


def test_without_a_compiler_it_says_so_once_and_runs_unfused():
    code = """
        import warnings, torch, opbridge
        x = torch.randn(4, 5)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for function in (lambda x: x.softmax(1), lambda x: x.exp() * 2):
                net = opbridge.compile(function, x)
                torch.testing.assert_close(net(x), function(x))
        print(sum("no C++ compiler" in str(each.message) for each in caught))
        print("0 fused" in net.explain())
    """
    assert run_python(code, **NO_COMPILER).split() == ["1", "True"]


def test_a_missing_op_is_named(tmp_path):
    @torch.library.custom_op("deployment_test::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    twice.register_fake(torch.empty_like)
    with pytest.raises(AssertionError, match="'deployment_test::twice', which is not registered"):
        run_python(RUN_SAVED, *saved(Model(twice), tmp_path))


def test_names_never_reach_the_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("OPBRIDGE_CACHE_DIR", str(tmp_path / "caché $(x)"))
    model = nn.Sequential()
    model.add_module("größe */;", nn.LayerNorm(4))
    x = torch.randn(2, 4)
    opbridge.compile(model, x).save(tmp_path / "net.opb")
    torch.testing.assert_close(opbridge.load_graph(tmp_path / "net.opb")(x), model(x))
    assert not any("größe" in path.read_text() for path in tmp_path.glob("*/sources/*"))


def test_the_stored_bundle_of_version_1():
    net = opbridge.load_graph(Path(__file__).parent / "data" / "version_1.opb")
    x = torch.linspace(-2, 2, 24).view(4, 6)
    y = x @ net.weight.t() + torch.arange(3.0)
    torch.testing.assert_close(net(x, scale=2), {"y": (y * 2).softmax(-1), "sums": [x.cumsum(0)]})
    torch.testing.assert_close(net.weight.data, torch.arange(18.0).view(3, 6) / 18)
    assert any(step.startswith("reduction") for step in steps(net))


def test_eight_processes_race_while_one_is_killed(tmp_path):
    """The first to reach the compiler hangs there, holding the cache's lock, until it is killed."""
    compiler = tmp_path / "c++"
    compiler.write_text(
        '#!/bin/sh\nif mkdir "$0.first" 2>/dev/null; then echo $PPID $$ >"$0.tmp"; '
        'mv "$0.tmp" "$0.pids"; exec sleep 600; fi\nexec c++ "$@"\n'
    )
    compiler.chmod(0o755)
    code = """
        import os, torch, opbridge
        from support.compiler import compile_traced, trace
        x = torch.arange(5.0)
        traced = trace(lambda x: (x * 3).sum(), x)
        def run():
            os.write(1, b"%d\\n" % compile_traced(traced)(x).item())
        for _ in range(8):
            if os.fork() == 0:
                run()
                os._exit(0)
        for _ in range(8):
            os.wait()
        run()
    """
    settings = {"CXX": str(compiler), "OPBRIDGE_CACHE_DIR": str(tmp_path / "cache")}
    with subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(code)],
        env=os.environ | settings,
        cwd=Path(__file__).parents[1],
        stdout=subprocess.PIPE,
    ) as racers:
        while not (tmp_path / "c++.pids").exists() and racers.poll() is None:
            time.sleep(0.05)
        for pid in (tmp_path / "c++.pids").read_text().split():
            os.kill(int(pid), 9)
        assert racers.communicate()[0].split() == [b"30"] * 8
    assert len(list(tmp_path.glob("cache/*/*.so"))) == 1


def test_inspect_describes_a_compiled_bundle():
    found = describe(Path(__file__).parent / "data" / "version_1.opb", list_nodes=True)
    assert found["inputs"] == [{"name": "x", "shape": ["s0_0", 6], "dtype": "float32"}]
    assert [output["shape"] for output in found["outputs"]] == [["s0_0", 3], ["s0_0", 6]]
    assert "  x: float32[s0_0, 6]" in summary(found)
    assert 'label="cumsum' in "".join(dot(found))
