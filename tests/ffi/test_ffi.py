"""Modules with tvm-ffi's ABI, built by the real packages."""

import shutil

import pytest
import torch
from torch.testing import assert_close

import opbridge
from opbridge.testing import check_op
from support import ROOT, allocated_bytes, compiled, fresh_namespace, leaf, needs_cuda, run_python
from support.graphs import Graph, params_bytes

pytest.importorskip("tvm_ffi")

OPS = {
    "affine": "(x: float32[..., D], bias: float32[D]?, scale: float = 1, shift: int = 0,"
    " negate: bool = false) -> (y: float32[..., D]) @rowwise @strided(x)",
    "times": "(a: float32[...], b: float32[...]) -> (c: float32[...]) @rowwise",
    "times_backward": "(grad_c: float32[...], a: float32[...], b: float32[...])"
    " -> (grad_a: float32[...], grad_b: float32[...])",
    "dtype_name": "(x: T[*]) -> ()",
    "keep": "(x: T[*]) -> ()",
    "stream": "(x: T[*], expected: int) -> () @device(cuda)",
    "too_few": "(x: T[*]) -> () = times",
    "listed": "(xs: list T[*]) -> () = keep",
}


@pytest.fixture(scope="module")
def module(tmp_path_factory):
    from tvm_ffi import cpp

    folder = str(tmp_path_factory.mktemp("ffi"))
    source = str(ROOT / "tests/ffi/modules/kernels.cpp")
    return cpp.build("kernels", cpp_files=source, extra_cflags=["-O0"], build_directory=folder)


@pytest.fixture(scope="module")
def lib(module):
    return opbridge.load(module, namespace="ffi", ops=OPS)


def test_views_scalars_and_absent_tensors(lib):
    def affine(x, bias=None, scale=1, shift=0, negate=False):
        return (scale * x + shift + (0 if bias is None else bias)) * (-1 if negate else 1)

    check_op(
        lib.affine,
        affine,
        [torch.randn(2, 3, 4), (torch.randn(2, 3), torch.randn(3), 0.5, 3, True)],
    )


def test_it_is_a_complete_op(lib):
    check_op(lib.times, torch.mul, [torch.randn(2, 3, 4).unbind()])
    a, b = leaf(3), leaf(3)
    assert_close(torch.vmap(torch.func.grad(lib.times))(a, b), b)
    assert_close(torch.autograd.grad(compiled(lib.times)(a, b).sum(), (a, b)), (b, a))


def test_the_kernel_allocates_from_pytorch(lib):
    x = torch.ones(1000)
    assert allocated_bytes(lambda: lib.times(x, x)) == pytest.approx(2 * x.nbytes, abs=64)


@pytest.mark.parametrize("name", ["bool", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int64"])
def test_dtypes_and_errors_arrive(lib, name):
    with pytest.raises(
        RuntimeError, match=f"ffi::dtype_name: the kernel failed: ValueError: it is {name}$"
    ):
        lib.dtype_name(torch.zeros(1, dtype=getattr(torch, name)))


def test_other_failures_leave_the_module_usable(lib):
    x = torch.ones(2)
    for call, message in [
        (lambda: lib.too_few(x), "TypeError: Mismatched number of arguments"),
        (lambda: lib.keep(x), "kept one of its tensors"),
        (lambda: lib.listed([x]), "cannot be given a list"),
        (lambda: lib.stream(x, 0), "no CPU kernel"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call()
    assert lib.times(x, x).tolist() == [1, 1]


@needs_cuda
def test_the_kernel_gets_pytorchs_stream(lib):
    x, side = torch.ones(1, device="cuda"), torch.cuda.Stream()
    with torch.cuda.stream(side):
        lib.stream(x, side.cuda_stream)
    with pytest.raises(RuntimeError, match="Check failed"):
        lib.stream(x, side.cuda_stream)


def test_a_rebuilt_module_may_register_its_global_functions_again(lib, module, tmp_path):
    rebuilt = shutil.copy(module, tmp_path)
    with open(rebuilt, "ab") as file:
        file.write(b"other bytes")
    again = opbridge.load(rebuilt, namespace=fresh_namespace(), ops=OPS)
    assert again.affine(torch.ones(1), None, 3).item() == 3


def test_a_step_in_a_graph(module, tmp_path):
    graph = Graph()
    x, weight = graph.argument("x", [2, 3]), graph.argument("weight", [2, 3])
    (tmp_path / "graph.json").write_text(
        graph.json(graph.call("times", graph.call("times", x, x), weight))
    )
    (tmp_path / "graph.params").write_bytes(params_bytes({"weight": torch.full([2, 3], 2.0)}))
    net = opbridge.load_graph(
        tmp_path / "graph.json", module=module, params=tmp_path / "graph.params"
    )
    net.save(tmp_path / "net.opb")
    data = torch.randn(2, 3)
    assert_close(opbridge.load_graph(tmp_path / "net.opb")(data), 2 * data * data)


def test_without_the_package_the_error_says_what_to_install(module, tmp_path):
    """A copy of the plugin has no tvm_ffi beside it."""
    copy = shutil.copytree(opbridge._installation.ROOT / "lib", tmp_path / "lib")
    program = """
        import sys, torch
        torch.ops.load_library(sys.argv[1])
        try:
            torch.ops.opbridge.load_module(sys.argv[2], "ffi", {"keep": "(x: T[*]) -> ()"})
        except RuntimeError as error:
            print(error)
        """
    assert "pip install apache-tvm-ffi" in run_python(program, copy / "libopbridge.so", module)
