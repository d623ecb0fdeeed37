"""Kernels from today's TVM, in a library named as MXNet's were."""

import runpy
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

import opbridge
from opbridge.testing import check_op
from support import ROOT, built_module, run_python

EXAMPLE = ROOT / "examples/tvm_vadd"

pytestmark = pytest.mark.skipif(find_spec("tvm") is None, reason="needs apache-tvm")


@pytest.fixture(scope="module")
def module(tmp_path_factory):
    path = tmp_path_factory.mktemp("tvmop") / "libtvmop.so"
    subprocess.run([sys.executable, EXAMPLE / "build.py", path], check=True)
    return path


@pytest.fixture(scope="module")
def lib(module):
    return opbridge.load(module, namespace="tvmop", ops=runpy.run_path(EXAMPLE / "train.py")["OPS"])


def test_the_example_trains_without_importing_tvm(module):
    program = """
        import runpy, sys
        runpy.run_path(sys.argv[2], run_name="__main__")
        assert not {"tvm", "tvm_ffi"} & sys.modules.keys()
        """
    assert run_python(program, module, EXAMPLE / "train.py") == "offset: 1.000 -2.000 3.000"


def test_ranks_are_padded(lib):
    check_op(
        lib.vadd,
        torch.add,
        [(torch.randn(2, 1, 3), torch.randn(4, 3)), (torch.tensor(1.0), torch.tensor(2.0))],
    )
    with pytest.raises(RuntimeError, match=r"(?s)no CPU kernel for a: float32 rank 6.*rank 5"):
        lib.vadd(torch.ones([1] * 6), torch.ones(1))


def test_attributes_in_the_name_and_an_output_passed_twice(lib):
    check_op(lib.copy, torch.clone, [torch.randn(2, 3)])
    check_op(lib.add_, torch.Tensor.add_, [torch.randn(2, 2, 3).unbind()])


def test_tvms_own_checks_are_reported(module):
    wrong = {"vadd": "(a: T[N], b: T[M]) -> (c: T[N]) = vaddfloat32_5float32_5float32_5"}
    lib = opbridge.load(module, namespace="tvmop_wrong", ops=wrong)
    with pytest.raises(RuntimeError, match=r"tvmop_wrong::vadd: the kernel failed: .*ndim"):
        lib.vadd(torch.ones(2), torch.ones(3))


def test_a_library_with_embedded_modules_is_refused():
    module = built_module(
        "tests/kernels/modules/plain.c", "-Wl,--defsym=__tvm_ffi__library_bin=sulk"
    )
    with pytest.raises(RuntimeError, match="embeds device code"):
        opbridge.load(module, namespace="tvmop_embedded", ops={"sulk": "(x: T[*]) -> ()"})
