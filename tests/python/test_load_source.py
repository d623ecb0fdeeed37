"""Building, caching and racing."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch

import opbridge
from support import ROOT, fresh_namespace

SOURCE = """
#include <opbridge/kernel.h>
#include "the amount.h"
static void shift(opbridge::In<float, 1> x, opbridge::Out<float, 1> y) { y[0] = x[0] + AMOUNT; }
OPBRIDGE_EXPORT(shift, "(x: float32[1]) -> (y: float32[1])");
"""


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A source and its header in an awkward folder, an empty cache, and a compiler that counts."""
    folder = tmp_path / "naïve $(touch x); #1"
    folder.mkdir()
    (folder / "shift.cpp").write_text(SOURCE)
    (folder / "the amount.h").write_text("#ifndef AMOUNT\n#define AMOUNT 1\n#endif\n")
    log = shlex.quote(str(folder / "builds"))
    counting = f'case " $* " in *" -shared "*) echo >> {log};; esac; exec c++ "$@"'
    monkeypatch.setenv("CXX", str(script(folder / "compiler", counting)))
    monkeypatch.setenv("OPBRIDGE_CACHE_DIR", str(folder / "cache"))
    return folder


def shift_and_builds(project, **options):
    lib = opbridge.load_source(project / "shift.cpp", namespace=fresh_namespace(), **options)
    return lib.shift(torch.zeros(1)).item(), len((project / "builds").read_text())


def test_only_a_change_builds_again(project):
    assert shift_and_builds(project) == (1, 1)
    assert shift_and_builds(project) == (1, 1)
    assert shift_and_builds(project, flags=["-DAMOUNT=5"]) == (5, 2)
    header = project / "the amount.h"
    before = header.stat()
    header.write_text(header.read_text().replace("1", "2"))
    os.utime(header, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert shift_and_builds(project) == (2, 3)
    (project / "shift.cpp").write_text(SOURCE.replace("+", "-"), newline="\r\n")
    assert shift_and_builds(project) == (-2, 4)


def test_a_damaged_entry_is_built_again(project):
    shift_and_builds(project)
    next(project.glob("cache/*/*.so")).write_bytes(b"junk")
    assert shift_and_builds(project) == (1, 2)


def test_a_header_edited_during_the_build_is_not_cached(project, monkeypatch):
    header = shlex.quote(str(project / "the amount.h"))
    edit = f"grep -q 7 {header} || echo '#define AMOUNT 7' > {header}"
    editing = script(project / "editing", f'{shlex.quote(os.environ["CXX"])} "$@" && ({edit})')
    monkeypatch.setenv("CXX", str(editing))
    assert shift_and_builds(project) == (1, 1)
    assert shift_and_builds(project) == (7, 2)


def test_c_sources_with_given_signatures():
    lib = opbridge.load_source(
        [ROOT / "tests/kernels/modules/plain.c"],
        namespace=fresh_namespace(),
        ops={"vadd": "(a: T[...], b: T[...]) -> (c: T[...])"},
    )
    assert lib.vadd(torch.ones(1), torch.ones(1)).item() == 2


def test_errors_name_the_cause(project, monkeypatch):
    def refuses(sources, message):
        with pytest.raises(RuntimeError, match=message):
            opbridge.load_source(sources, namespace=fresh_namespace())

    (project / "broken.cpp").write_text("int f() { return undeclared; }")
    refuses(
        [project / "shift.cpp", project / "broken.cpp"], r"(?s)broken.cpp: the build .*undeclared"
    )
    refuses([], "nothing to build")
    refuses(project / "absent.cpp", "absent.cpp: cannot open it")
    refuses(project / "the amount.h", "must end in")
    assert not list(project.glob("cache/*/.opbridge-*"))
    monkeypatch.setenv("OPBRIDGE_CACHE_DIR", str(project / "shift.cpp"))
    refuses(project / "shift.cpp", "Set OPBRIDGE_CACHE_DIR")
    monkeypatch.setenv("CXX", "no-such-compiler")
    refuses(project / "shift.cpp", "cannot find the compiler 'no-such-compiler'")


def test_eight_processes_race_and_the_builder_is_killed(project, monkeypatch):
    # The first compiler says who started it, and hangs. Forking saves seven imports of torch.
    stuck = shlex.quote(str(project / "stuck"))
    hang = f"if mkdir {stuck}; then cd {stuck}; echo $PPID $$ > t; mv t ids; exec sleep 300; fi"
    hanging = script(project / "hanging", f'{hang}; exec {shlex.quote(os.environ["CXX"])} "$@"')
    monkeypatch.setenv("CXX", str(hanging))
    program = """
import os, sys, torch, opbridge
for _ in range(8):
    if os.fork() == 0:
        lib = opbridge.load_source(sys.argv[1], namespace="raced")
        os.write(1, b"%g " % lib.shift(torch.zeros(1)).item())
        os._exit(0)
for _ in range(8):
    os.wait()
"""
    command = [sys.executable, "-c", program, project / "shift.cpp"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as racers:
        while not (project / "stuck/ids").exists():
            assert racers.poll() is None
            time.sleep(0.05)
        builder, orphan = map(int, (project / "stuck/ids").read_text().split())
        os.kill(builder, signal.SIGKILL)
        output, _ = racers.communicate()
    os.kill(orphan, signal.SIGKILL)
    assert output.split() == ["1"] * 7
    assert shift_and_builds(project) == (1, 1)


def test_a_cmake_project_builds_a_module_for_several_cpu_levels(tmp_path):
    (tmp_path / "shift.cpp").write_text(SOURCE)
    (tmp_path / "the amount.h").write_text("#define AMOUNT (BASE + OPBRIDGE_CPU_LEVEL)")
    (tmp_path / "CMakeLists.txt").write_text("""
        cmake_minimum_required(VERSION 3.24)
        project(user CXX)
        find_package(opbridge 0.1 REQUIRED)
        opbridge_add_module(shift CPU_LEVELS 3 4 SOURCES shift.cpp)
        target_compile_definitions(shift PRIVATE BASE=10)
    """)
    cmake = shutil.which("cmake", path=f"{sys.prefix}/bin:{os.environ['PATH']}")
    found = f"-Dopbridge_DIR={opbridge.cmake_dir()}"
    subprocess.run([cmake, "-S", tmp_path, "-B", tmp_path / "build", found], check=True)
    subprocess.run([cmake, "--build", tmp_path / "build"], check=True)
    lib = opbridge.load(tmp_path / "build/shift.so", namespace=fresh_namespace())
    level = {"AVX512": 4, "AVX2": 3}.get(torch.backends.cpu.get_cpu_capability(), 1)
    assert lib.shift(torch.zeros(1)).item() == 10 + level
