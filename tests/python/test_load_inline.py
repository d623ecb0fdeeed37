"""Source as text, the debug build, and the parts of signatures that they are tried with."""

import inspect
import re
import shutil

import numpy
import pytest
import torch

import opbridge
from support import compiled, fresh_namespace

SOURCE = """
#include <opbridge/kernel.h>
using namespace opbridge;

void pick(Context context, In<float, 2> x, int64_t row, int64_t column, Out<float, 0> y) {
  context.parallel_for(2, 1, [&](int64_t, int64_t) { y() = x[row][column] + x(row, column); });
}
OPBRIDGE_EXPORT(pick, "(x: float32[M, N], at: int[2] = [0, 1]) -> (y: float32[])");

void careless(Optional<In<float, 0>> x, Optional<double> k, Out<float, 0> y) { y() = x() * *k; }
OPBRIDGE_EXPORT(careless, "(x: float32[]?, k: float?, y: mut float32[]) -> ()");

void crop(In<float, 2> x, int64_t, int64_t, double scale, double shift, Out<float, 2> y) {
  for (int64_t i = 0; i < y.size(0); ++i)
    for (int64_t j = 0; j < y.size(1); ++j) y(i, j) = x(i, j) * scale + shift;
}
OPBRIDGE_EXPORT(crop, R"((x: float32[H, W], size: int[2], line: float[2] = (1, 0))
    -> (y: float32[min(H, size[0]), max(0, min(W, size[1]))]))");
"""


@pytest.fixture(scope="module")
def lib():
    return opbridge.load_inline(SOURCE, namespace="inline", debug=True)


@pytest.mark.parametrize(
    ("at", "index", "extent"), [((2, 0), 2, 2), ((0, 3), 3, 3), ((0, -1), -1, 3)]
)
def test_debug_checks_each_index(lib, at, index, extent):
    x = torch.arange(6.0).view(2, 3)
    assert lib.pick(x) == 2
    message = f"inline::pick: .*index {index} is out of range for an extent of {extent}"
    with pytest.raises(RuntimeError, match=message):
        lib.pick(x, at)


def test_debug_checks_optional_arguments(lib):
    lib.careless(torch.tensor(2.0), 3.0, y := torch.zeros(()))
    assert y == 6
    for x, k in (None, 3.0), (torch.tensor(2.0), None):
        with pytest.raises(RuntimeError, match=r"inline::careless: .*optional .* is absent"):
            lib.careless(x, k, y)


def test_a_fixed_list_is_no_tensor(lib):
    with pytest.raises(RuntimeError, match="'at' takes a list of 2 numbers, but is given Tensor"):
        lib.pick(torch.ones(2, 2), torch.tensor([0, 1]))


def test_fixed_lists_and_min_and_max(lib):
    x = torch.arange(12.0).view(3, 4)
    for call in lib.crop, torch.ops.inline.crop, compiled(lib.crop, dynamic=True):
        assert torch.equal(call(x, [2, 9]), x[:2])
        assert torch.equal(call(x, (5, 3), (2, 0.5)), x[:, :3] * 2 + 0.5)
        assert torch.equal(call(x, 2), x[:2, :2])
        assert call(x, [1, -5]).shape == (1, 0)
    assert lib.crop(x, [numpy.int64(1), torch.tensor(2)]).shape == (1, 2)
    assert torch.equal(torch.vmap(lib.crop, (0, None))(x[None], [1, 2]), x[None, :1, :2])
    assert torch.equal(opbridge.compile(lambda x: lib.crop(x, [2, 3], [2, 0]), x)(x), x[:2, :3] * 2)
    for size, message in (
        ([1, 2, 3], "has 3 items, but takes 2"),
        ([1, 2.5], "takes int"),
        ([True, 1], "takes int"),
    ):
        with pytest.raises(RuntimeError, match=message):
            lib.crop(x, size)


@pytest.mark.parametrize(
    ("signature", "message"),
    [
        ("(x: T[N], s: int[2]) -> (y: T[s[2]])", r"s\[2\] is not an item"),
        ("(x: T[s[0]], s: float[2]) -> ()", r"s\[0\] is not an item"),
        ("(x: T[N], s: int[2] = [1, 2, 3]) -> ()", "expected 2 numbers"),
        ("(x: T[N], s: int[0]) -> ()", "from 1 to 16"),
        ("(x: T[N], s: int[N]) -> ()", "needs a sized dtype"),
        ("(x: T[min(N, 2)]) -> ()", "nothing determines N"),
    ],
)
def test_bad_signatures(signature, message):
    with pytest.raises(RuntimeError, match=message):
        opbridge.formula("f" + signature, namespace=fresh_namespace())(lambda *_: None)


def test_an_error_names_this_file_and_line():
    line = inspect.currentframe().f_lineno + 3
    source = """
        #include <opbridge/kernel.h>
        int broken = no_such_name;
    """
    with pytest.raises(
        RuntimeError, match=rf"{re.escape(__file__)}:{line}:\d+: error.*no_such_name"
    ):
        opbridge.load_inline(source, namespace=fresh_namespace())
    with pytest.raises(RuntimeError, match="<source>:2:"):
        opbridge.load_inline("\n" + "oops".upper() * 2, namespace=fresh_namespace())
    with pytest.raises(TypeError, match="use load_source"):
        opbridge.load_inline(["a.cpp"], namespace=fresh_namespace())


CUDA_SOURCE = """
    #include <opbridge/cuda.h>
    using namespace opbridge;
    __global__ void first(In<float, 2> x, Out<float, 0> y) { y() = x[0][0]; }
    void pick(Context context, In<float, 2> x, int64_t, int64_t, Out<float, 0> y) {
      cuda::launch(context, first, {1, 1}, x, y);
    }
    OPBRIDGE_EXPORT_CUDA(pick, "(x: float32[M, N], at: int[2] = [0, 1]) -> (y: float32[])");
"""


def test_emulated_cuda_text_takes_the_place_of_the_cpus_kernel():
    options = {"namespace": fresh_namespace(), "debug": True, "emulate": True}
    lib = opbridge.load_inline(SOURCE, cuda_source=CUDA_SOURCE, **options)
    assert lib.pick(torch.tensor([[5.0, 6.0]])) == 5
    with pytest.raises(
        RuntimeError, match=r"in first \(cuda_source.cu:4\).* index 0 is out of range"
    ):
        lib.pick(torch.ones(0, 2))


@pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")
def test_cuda_text_builds_with_checks_beside_the_cpus():
    options = {"cuda_flags": ["-arch=sm_90"], "debug": True}
    lib = opbridge.load_inline(SOURCE, cuda_source=CUDA_SOURCE, namespace="both", **options)
    assert lib.pick(torch.ones(1, 2)) == 2
    assert '"cuda"' in torch.ops.opbridge._describe("both::pick")
