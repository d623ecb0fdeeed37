"""No kernel may be added to the project without a test that runs it."""

import subprocess

from emulated import test_bundled_ops, test_faults, test_language
from support import ROOT
from support.emulation import MODULES, emulated, kernels_that_never_ran, kernels_written_in

#: Each of these has a test that fails unless every kernel in its SOURCES was launched.
COUNTED = {
    path for tests in (test_bundled_ops, test_faults, test_language) for path in tests.SOURCES
}

#: One kernel stands in a string in each, and the test that has or reads the string runs it.
IN_TEXT = {
    "docs/emulator.md",  # tests/python/test_examples.py
    "tests/emulated/test_building.py",
    "tests/python/test_load_inline.py",
}
#: The first only rewrites the keyword. support.cuda_emulator launches what the second generates.
TOOLS = {"kernels/builder/cuda_syntax.cpp", "graph/codegen/cuda/cuda_kernel.cpp"}


def test_every_kernel_in_the_project_is_one_that_a_test_runs():
    search = ["git", "grep", "--untracked", "-lIF", "__global"]
    names = subprocess.check_output(search, cwd=ROOT, text=True).splitlines()
    counts = {name: len(kernels_written_in(ROOT / name)) for name in {*names} - TOOLS}
    uncounted = {name: n for name, n in counts.items() if n and ROOT / name not in COUNTED}
    assert uncounted == dict.fromkeys(IN_TEXT, 1)


def test_a_kernel_that_is_not_launched_is_noticed():
    source = MODULES / "functions.cu"
    idle = kernels_that_never_ran(emulated(source), [source, ROOT / "tests/cuda/scale.cu"])
    assert "scale.cu:3" in idle[0]
    assert sum("narrow_kernel<" in signature for signature in idle) == 2
