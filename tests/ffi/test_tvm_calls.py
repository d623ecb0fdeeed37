"""Modules from TVM 0.22 and later that call functions by name."""

import pytest
import torch

import opbridge
from support import built_module, fresh_namespace

tvm_ffi = pytest.importorskip("tvm_ffi")

SOURCE = "tests/ffi/modules/tvm_calls.c"
OPS = {
    "forward": "(x: float32[N], scale: float) -> (y: float32[N])",
    "lost": "(x: float32[N]) -> ()",
    "lost_in_parallel": "(x: float32[N]) -> ()",
}
KINDS = {
    "0.25-llvm": (),
    "0.25-c": ("-DUNDEFINED_NAMES",),
    "0.26-llvm": ("-DLOOK_UP=TVMFFIEnvModLookupFromImports",),
    "0.26-c": ("-DLOOK_UP=TVMFFIEnvModLookupFromImports", "-DUNDEFINED_NAMES"),
}


@pytest.fixture(scope="module", params=KINDS)
def lib(request):
    module = built_module(SOURCE, *KINDS[request.param])
    return opbridge.load(module, namespace=fresh_namespace(), ops=OPS)


def test_a_registered_function_gets_the_arguments_and_may_raise(lib):
    def scaled(x, scale, y):
        if scale == 0:
            raise ValueError("no scale")
        torch.from_dlpack(y).copy_(torch.from_dlpack(x) * scale)

    tvm_ffi.register_global_func("tests.forwarded", scaled, override=True)
    assert lib.forward(torch.arange(3.0), 2.5).tolist() == [0, 2.5, 5]
    with pytest.raises(RuntimeError, match="forward: the kernel failed: ValueError: no scale"):
        lib.forward(torch.ones(1), 0)


@pytest.mark.parametrize("op", ["lost", "lost_in_parallel"])
def test_an_unknown_function_is_named(lib, op):
    with pytest.raises(RuntimeError, match=rf"{op}: .*'tests\.absent', which is not registered"):
        getattr(lib, op)(torch.ones(1))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-DLOOK_UP=TVMFFIFromTheFuture"], "it needs TVMFFIFromTheFuture, which neither"),
        (["-D__tvm_ffi__library_ctx=__tvm_ffi_library_ctx"], r"it was built by TVM 0\.21"),
        (
            [f"-D__tvm_ffi_{name}={name}" for name in (*OPS, "_library_ctx")],
            r"it was built by TVM 0\.21",
        ),
    ],
)
def test_a_module_that_cannot_be_served_is_refused(flags, message):
    with pytest.raises(RuntimeError, match=message):
        opbridge.load(built_module(SOURCE, *flags), namespace=fresh_namespace(), ops=OPS)
