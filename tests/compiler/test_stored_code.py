"""A bundle's code runs only if it is current, and fits the processor."""

import os
import platform
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torch

import opbridge
from support import ROOT, run_python
from support.small_modules import built, by_hand, kernel, loaded, written

DATA = Path(__file__).parent / "data"
X = torch.arange(20.0)


@pytest.mark.skipif(
    platform.machine() != "x86_64" or torch.backends.cpu.get_cpu_capability() == "DEFAULT",
    reason="no level to lose",
)
def test_a_bundled_module_is_refused_by_a_processor_that_is_too_old(tmp_path):
    source = written(tmp_path / "k.c", kernel("x[i] * 3 + 1"))
    choosing = """
        __attribute__((target("avx2"), noinline)) static float fast(float x) { return x * 3 + 1; }
        static float any(float x) { return __builtin_cpu_supports("avx2") ? fast(x) : x * 3 + 1; }
    """
    choosing = written(tmp_path / "choosing.c", kernel("any(x[i])", choosing))
    modules = {
        "built": built(source),
        "lowered": built(source, flags=["-march=x86-64"]),
        "by_hand": loaded(by_hand(source, tmp_path / "k.so", "-O3", "-mavx2", "-s")),
        "plain": loaded(by_hand(source, tmp_path / "k.so", "-O3", "-march=x86-64")),
        "choosing": loaded(by_hand(choosing, tmp_path / "k.so", "-O3", "-march=x86-64")),
    }
    for name, lib in modules.items():
        opbridge.compile(lib.value, X).save(tmp_path / name)
    program = """
        import sys, torch, opbridge
        for name in sys.argv[1:]:
            try:
                print(opbridge.load_graph(name)(torch.arange(20.0))[2].item())
            except RuntimeError as error:
                print(error)
    """
    lines = run_python(program, *modules, cwd=tmp_path, OPBRIDGE_MAX_CPU_LEVEL=2).splitlines()
    results = dict(zip(modules, lines, strict=True))
    for name in ("built", "by_hand"):
        refusal = results.pop(name)
        assert refusal.startswith(f"{name}: a module in it cannot run here: it needs x86-64-v")
        assert "this processor is x86-64-v2" in refusal
    assert set(results.values()) == {"7.0"}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the extensions are x86-64's")
def test_a_module_that_needs_a_missing_extension_never_starts(tmp_path):
    if " xop " in Path("/proc/cpuinfo").read_text():
        pytest.skip("this processor has the extension")
    trap = "__attribute__((constructor)) static void start(void) { __builtin_trap(); }"
    with pytest.raises(RuntimeError, match=r"it needs .*xop"):
        built(written(tmp_path / "k.c", kernel("1", trap)), flags=["-mxop"])
    with_kit = written(tmp_path / "k.cpp", f"#include <opbridge/kernel.h>\n{trap}")
    flags = "-std=c++20", "-mxop", "-s", "-Wl,--gc-sections"
    with pytest.raises(RuntimeError, match=r"k\.so: it needs .*xop"):
        opbridge.load(by_hand(with_kit, tmp_path / "k.so", *flags), namespace="never")


def test_a_changed_header_reaches_a_stored_bundle(tmp_path):
    """A copy of the installed plugin stands for a later release, in which tanh has changed."""
    opbridge.compile(torch.tanh, X).save(tmp_path / "net.opb")
    root = Path(opbridge.include_dir()).parent
    shutil.copytree(root / "lib", tmp_path / "opbridge/lib")
    program = """
        import os, shutil, sys, warnings, torch
        torch.ops.load_library("opbridge/lib/libopbridge_core.so")
        torch.ops.load_library = lambda path: None
        import opbridge

        def run(path, compiler, *inputs, **keywords):
            os.environ["CXX"] = compiler
            net = opbridge.load_graph(path)
            return net(*inputs, **keywords), "0 fused" not in net.explain(), net

        def show(compiler):
            y, is_fused, _ = run("net.opb", compiler, torch.zeros(20))
            print(y[0].item(), is_fused)

        show("absent")  # Without headers.
        shutil.copytree(sys.argv[1], "opbridge/include")
        show("absent")
        with open("opbridge/include/opbridge/simd/math.h", "a") as header:
            header.write("#define tanh(x) exp(x)\\n")
        show("c++")
        show("absent")

        x = torch.linspace(-2, 2, 24).view(4, 6)
        result, _, old = run(sys.argv[2], "absent", x, scale=2)
        wanted = ((x @ old.weight.t() + torch.arange(3.0)) * 2).softmax(-1)
        torch.testing.assert_close(result["y"], wanted)
    """
    printed = run_python(program, root / "include", DATA / "version_1.opb", cwd=tmp_path)
    assert printed.splitlines() == ["0.0 True", "0.0 True", "1.0 True", "0.0 False"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.skipif(platform.machine() != "x86_64", reason="it holds x86-64 code")
def test_saving_clears_only_abandoned_drafts(tmp_path):
    net = opbridge.load_graph(ROOT / "tests/graph/data/version_1_x86_64.opb")
    child = os.fork()
    if child == 0:
        try:
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
            net.save(tmp_path / "killed.opb")
        finally:
            os._exit(0)
    assert os.WTERMSIG(os.waitpid(child, 0)[1]) == signal.SIGXFSZ
    elsewhere = ".opbridge-0123456789abcdef-7-"
    kept = {elsewhere + "1", ".opbridge-notes-of-my-own"}
    for name in [*kept, elsewhere + "2"]:
        (tmp_path / name).touch()
        if name != elsewhere + "1":
            os.utime(tmp_path / name, (0, 0))
    net.save(tmp_path / "net.opb")
    assert set(os.listdir(tmp_path)) == kept | {"net.opb"}
