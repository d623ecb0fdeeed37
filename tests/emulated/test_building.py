"""What `emulate=True` takes and refuses when it builds."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import opbridge
from opbridge._emulation import emulation_flags
from support import fresh_namespace

KERNEL = """
__global__ void kernel(PARAMETER y) {
  BODY;
}
void start(float* y, cudaStream_t stream) { kernel<<<1, 4, 0, stream>>>(y); }
"""
EXPORT = """
#include <cuda_runtime.h>
#include <opbridge/kernel.h>
void start(float* y, cudaStream_t stream);
void fill(opbridge::Context context, opbridge::In<float, 1>, opbridge::Out<float, 1> y) {
  start(y.data(), static_cast<cudaStream_t>(context.stream()));
}
OPBRIDGE_EXPORT_CUDA(fill, "(x: float32[N]) -> (y: float32[4])");
"""
X = torch.ones(1)


def kernel(body, parameter="float*"):
    return KERNEL.replace("BODY", body).replace("PARAMETER", parameter)


def load(text, **options):
    return opbridge.load_inline(
        cuda_source=text + EXPORT, namespace=fresh_namespace(), emulate=True, **options
    )


def test_files_as_users_keep_them_build_without_nvcc_and_again_after_a_change(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("CUDACXX", "/no/nvcc")
    folder = tmp_path / 'my "größe", $x'
    folder.mkdir(), (tmp_path / "more").mkdir()
    (folder / "binding.cpp").write_text(EXPORT)
    (folder / "k.cu").write_text('\ufeff#include "k.cuh"\r\n')

    def values(body):
        (tmp_path / "more/k.cuh").write_text(
            kernel(body).replace("<<<", "<< <").replace("\n", "\r\n")
        )
        flags = [
            "-I",
            tmp_path / "more",
            "-DSTEP=3",
            "-arch=sm_80",
            "--expt-relaxed-constexpr",
            "-O3",
        ]
        sources = [folder / "k.cu", folder / "binding.cpp"]
        lib = opbridge.load_source(sources, namespace="kept", emulate=True, cuda_flags=flags)
        return lib.fill(X).tolist()

    body = "__shared__ int größe[N]; y[threadIdx.x] = (größe[threadIdx.x] = STEP) + sizeof(größe)"
    assert values(body.replace("N", "4")) == [19] * 4
    assert values(body.replace("N", "__CUDA_ARCH__")) == [3203] * 4


def test_calls_from_many_threads_take_turns():
    lib = load(
        kernel(
            'asm volatile("" ::: "memory"); __shared__ float s[4]; s[threadIdx.x] = threadIdx.x; '
            "__syncthreads(); y[threadIdx.x] = s[3 - threadIdx.x]"
        )
    )
    with ThreadPoolExecutor(4) as pool:
        assert {tuple(y.tolist()) for y in pool.map(lib.fill, [X] * 400)} == {(3, 2, 1, 0)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            kernel('asm("mov.u32 %0, " "%%laneid;" : "=r"(*y))'),
            "g.py:15: inline PTX, 'mov.u32 %0, %%lan",
        ),
        (
            kernel("*y = __activemask()"),
            r"g.py:15: __activemask \(which lanes run in step\) is not emu",
        ),
        (kernel("cudaEvent_t event"), r"cudaEvent_t \(events\) is not emulated"),
        ("#include <mma.h>", "<mma.h> is not emulated"),
        ("#include <cooperative_groups.h>", "<cooperative_groups.h> is not emulated"),
        ("#include <thrust/sort.h>", "(?s)thrust/sort.h.* cannot be found is not emulated"),
        (kernel("*y = clock64()"), "(?s)g.py:15:.*clock64.* cannot be found is not emulated"),
        (kernel("__shared__ int count = 0"), "cannot have an initial value"),
        (kernel("", "float* const&"), "g.py:14: a kernel takes a reference"),
        ("extern __device__ int count;", "a variable that files share, count, is not emulated"),
        ("template <class T> __device__ T count;", "template that is not const, count, is not emu"),
        (kernel("{"), "has no partner"),
    ],
    ids=range(12),
)
def test_what_is_not_emulated_is_refused_by_name(text, message):
    with pytest.raises(RuntimeError, match=message):
        load(text)


@pytest.mark.parametrize(
    ("text", "deed"),
    [
        (kernel("") + "float* p; auto status = cudaMalloc(&p, 4);", "calls cudaMalloc"),
        (
            "#include <thread>"
            + kernel("")
            .replace("{ kernel", "{ std::thread([&] { kernel")
            .replace("(y); }", "(y); }).join(); }"),
            "launches a kernel",
        ),
    ],
    ids=["constructor", "thread"],
)
def test_cuda_outside_an_exported_function_fails_that_module_alone(text, deed):
    lib = load(text)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=f"{deed} outside a function that OPBRIDGE_EXPORT"):
            lib.fill(X)
    assert load(kernel("y[threadIdx.x] = 1")).fill(X).tolist() == [1] * 4


def test_nvccs_flags():
    given = "-D A=1 --define-macro=B,C -Iinclude -gencode arch=compute_86,code=sm_86 -arch=sm_75"
    tuning = " -O3 -std=c++17 -Xptxas -v --maxrregcount=64 -lineinfo -Xcompiler=-g,-O0"
    wanted = "-D__CUDA_ARCH__=860 -DA=1 -DB -DC -Iinclude -g -O0"
    assert emulation_flags("load_source", (given + tuning).split()) == wanted.split()
    with pytest.raises(ValueError, match="nvcc's '--use_fast_math' is not emulated"):
        load("", cuda_flags=["--use_fast_math"])


def test_there_must_be_something_to_emulate():
    with pytest.raises(ValueError, match="emulate=True is for CUDA"):
        opbridge.load_inline(EXPORT, namespace=fresh_namespace(), emulate=True)
