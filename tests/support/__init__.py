"""What the Python tests share."""

import functools
import itertools
import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest
import torch

import opbridge

ROOT = Path(__file__).parents[2]

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")

_has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
#: Without AVX-512, the other tests run at level 3 already.
LOWER_CPU_LEVELS = [1, 3] if _has_avx512 else [1]

_numbers = itertools.count()
_modules = tempfile.TemporaryDirectory(prefix="opbridge-test-")


def fresh_namespace():
    return f"test_{next(_numbers)}"


def run_python(code, *arguments, cwd=None, **environment):
    """Runs `code` in a new interpreter, requires success, and returns what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    env = os.environ | {name: str(value) for name, value in environment.items()}
    result = subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.strip()


@functools.cache
def built_module(source, *flags):
    """Builds a module as a user would by hand, with nothing but the installed headers."""
    source = ROOT / source
    output = Path(_modules.name) / f"{source.stem}{next(_numbers)}.so"
    compiler = ["cc"] if source.suffix == ".c" else ["c++", "-std=c++20"]
    include = ["-I", opbridge.include_dir()]
    subprocess.run(
        [*compiler, "-shared", "-fPIC", *include, source, "-o", output, *flags], check=True
    )
    return output


def allocated_bytes(work):
    """All that `work` takes from the CPU allocator, whether or not it gives it back."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        work()
    events = profile.profiler.kineto_results.events()
    return sum(max(event.nbytes(), 0) for event in events if event.name() == "[memory]")


def python_calls(work):
    """The names of the Python functions that `work` enters on this thread."""
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        work()
    finally:
        sys.setprofile(None)
    return names[1:]


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)
