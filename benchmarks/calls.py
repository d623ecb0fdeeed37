"""What one call of a tiny op costs by each route, and what it costs to build."""

import argparse
import functools
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils import cpp_extension

import opbridge
from harness import compare, print_machine, print_table

OURS = """
#include <opbridge/kernel.h>
using opbridge::In, opbridge::Out;

void mul(In<float, 1> a, In<float, 1> b, Out<float, 1> c) {
  for (int64_t i = 0; i < c.numel(); ++i) c[i] = a[i] * b[i];
}
OPBRIDGE_EXPORT(mul, "(a: T[...], b: T[...]) -> (c: T[...])");

void mul_backward(In<float, 1> grad_c, In<float, 1> a, In<float, 1> b, Out<float, 1> grad_a,
                  Out<float, 1> grad_b) {
  mul(grad_c, b, grad_a);
  mul(grad_c, a, grad_b);
}
OPBRIDGE_EXPORT(mul_backward,
                "(grad_c: T[...], a: T[...], b: T[...]) -> (grad_a: T[...], grad_b: T[...])");
"""

# The same loop, as a Python function and as an op in the way of PyTorch's tutorials.
THEIRS = """
at::Tensor times(const at::Tensor& a, const at::Tensor& b) {
  TORCH_CHECK(a.sizes() == b.sizes());
  const at::Tensor x = a.contiguous(), y = b.contiguous();
  at::Tensor c = at::empty(a.sizes(), a.options());
  const float *p = x.const_data_ptr<float>(), *q = y.const_data_ptr<float>();
  float* r = c.mutable_data_ptr<float>();
  for (int64_t i = 0, n = c.numel(); i < n; ++i) r[i] = p[i] * q[i];
  return c;
}

struct Multiply : torch::autograd::Function<Multiply> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, at::Tensor a, at::Tensor b) {
    context->save_for_backward({a, b});
    at::AutoDispatchBelowADInplaceOrView guard;
    return times(a, b);
  }
  static torch::autograd::tensor_list backward(torch::autograd::AutogradContext* context,
                                               torch::autograd::tensor_list grads) {
    const auto saved = context->get_saved_variables();
    return {times(grads[0], saved[1]), times(grads[0], saved[0])};
  }
};

TORCH_LIBRARY(by_hand, library) {
  library.def("mul(Tensor a, Tensor b) -> Tensor");
  library.impl("mul", c10::kCPU, times);
  library.def("mul_with_grad", [](at::Tensor a, at::Tensor b) { return Multiply::apply(a, b); });
}
"""


FOREIGN = """
void times(tvm::ffi::TensorView a, tvm::ffi::TensorView b, tvm::ffi::TensorView c) {
  auto *p = static_cast<float*>(a.data_ptr()), *q = static_cast<float*>(b.data_ptr());
  for (int64_t i = 0; i < c.numel(); ++i) static_cast<float*>(c.data_ptr())[i] = p[i] * q[i];
}
"""


# The variable makes it look like a library from TVM 0.7 to 0.9, whose kernels assume 128 bytes.
PACKED = """
#include <opbridge/abi.h>
const char __tvm_main__[] = "times";

int times(OpbridgeValue* values) {
  const DLTensor *a = values[0].pointer, *b = values[1].pointer, *c = values[2].pointer;
  const float *p = a->data, *q = b->data;
  for (int64_t i = 0; i < c->shape[0]; ++i) ((float*)c->data)[i] = p[i] * q[i];
  return 0;
}
"""


def build_ours(folder: Path) -> tuple[opbridge.Library, float]:
    (folder / "mul.cpp").write_text(OURS)
    seconds = []
    for attempt in range(5):
        os.environ["OPBRIDGE_CACHE_DIR"] = str(folder / f"cache{attempt}")
        start = time.perf_counter()
        lib = opbridge.load_source(folder / "mul.cpp", namespace="ours")
        seconds.append(time.perf_counter() - start)
    return lib, statistics.median(seconds)


def build_theirs(folder: Path) -> tuple[Any, float]:
    start = time.perf_counter()
    extension = cpp_extension.load_inline(
        "by_hand", THEIRS, functions="times", extra_cflags=["-O3"], build_directory=str(folder)
    )
    return extension, time.perf_counter() - start


def python_custom_op(extension: Any) -> Any:
    @torch.library.custom_op("in_python::mul", mutates_args=())
    def mul(a: Tensor, b: Tensor) -> Tensor:
        result: Tensor = extension.times(a, b)
        return result

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        a, b = ctx.saved_tensors
        return mul(grad, b), mul(grad, a)

    def save(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    mul.register_autograd(backward, setup_context=save)
    return mul


def time_calls(routes: dict[str, Any], *, grad: bool, backward: bool = False) -> dict[str, float]:
    a, b = (torch.randn(8, requires_grad=grad) for _ in range(2))
    ones = torch.ones(8)
    for op in routes.values():
        torch.testing.assert_close(op(a, b), a * b)
        if grad:
            torch.testing.assert_close(torch.autograd.grad(op(a, b), (a, b), ones), (b, a))

    def work(op: Any) -> Any:
        if backward:
            return lambda: torch.autograd.grad(op(a, b), (a, b), ones)
        return lambda: op(a, b)

    times = compare({name: work(op) for name, op in routes.items()}, rounds=41, round_seconds=0.01)
    return {name: seconds * 1e6 for name, seconds in times.items()}


def report_ffi() -> None:
    import tvm_ffi.cpp

    with tempfile.TemporaryDirectory() as folder:
        path = tvm_ffi.cpp.build_inline(
            "times", cpp_sources=FOREIGN, functions="times", build_directory=folder
        )
        kernel = tvm_ffi.load_module(path).times
        signature = "(a: float32[...], b: float32[...]) -> (c: float32[...])"
        lib = opbridge.load(path, namespace="foreign", ops={"times": signature})

    def direct(a: Tensor, b: Tensor) -> Tensor:
        c = torch.empty_like(a)
        kernel(a, b, c)
        return c

    routes = {
        "opbridge `lib.op`": lib.times,
        "Called directly, with `empty_like`": direct,
        "The same in a Python `custom_op`": torch.library.custom_op(
            "in_python::foreign", direct, mutates_args=()
        ),
    }
    times = time_calls(routes, grad=False)
    rows = [[name, cost, cost / times["opbridge `lib.op`"]] for name, cost in times.items()]
    print_table(
        "One call of a tvm-ffi kernel", ["Route", "Time (µs)", "Speed-up from opbridge"], rows
    )


def report_packed() -> None:
    signature = "(a: float32[N], b: float32[N]) -> (c: float32[N])"
    routes: dict[str, Any] = {"`torch.mul`": torch.mul}
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "times.c")
        source.write_text(PACKED)
        for name, decorator in ("With `@align(64)`", " @align(64)"), ("Without it", ""):
            ops = {"times": signature + decorator}
            routes[name] = opbridge.load_source(
                source, namespace=f"old{len(routes)}", ops=ops
            ).times

    memory, columns = torch.randn(128), []
    for remainder in 0, 64:
        first = (remainder - memory.data_ptr()) % 128 // 4
        a, b = memory[first:][:8], memory[first + 32 :][:8]
        for op in routes.values():
            torch.testing.assert_close(op(a, b), a * b)
        works = {name: functools.partial(op, a, b) for name, op in routes.items()}
        columns.append(compare(works, rounds=41, round_seconds=0.01))
    print_table(
        "One call of a kernel that may be from TVM 0.7 to 0.9 (µs)",
        ["Route", "Inputs aligned to 128 bytes", "Only to 64"],
        [[name, *(column[name] * 1e6 for column in columns)] for name in routes],
    )


def report_cuda() -> None:
    a, b = torch.randn(2, 8, device="cuda")
    routes: dict[str, Any] = {
        "opbridge `ops.vadd`": opbridge.ops.vadd,
        "`torch.add`": torch.add,
        "opbridge through `torch.ops`": torch.ops.opbridge_ops.vadd.default,
        "`torch.ops.aten.add.Tensor`": torch.ops.aten.add.Tensor,
    }
    for op in routes.values():
        torch.testing.assert_close(op(a, b), a + b)
    works = {name: functools.partial(op, a, b) for name, op in routes.items()}
    times = compare(works, rounds=41, round_seconds=0.01, synchronize=torch.cuda.synchronize)
    rows = [[name, seconds * 1e6] for name, seconds in times.items()]
    print_table("One CUDA call on 8 elements (µs)", ["Route", "No grad"], rows)


def report_cpu() -> None:
    with tempfile.TemporaryDirectory() as folder:
        lib, our_seconds = build_ours(Path(folder))
        extension, their_seconds = build_theirs(Path(folder))

    by_hand = "hand-written `TORCH_LIBRARY` op"
    routes = {
        "opbridge `lib.op`": lib.mul,
        "`torch.mul`": torch.mul,
        "opbridge through `torch.ops`": torch.ops.ours.mul.default,
        "`torch.ops.aten.mul.Tensor`": torch.ops.aten.mul.Tensor,
        by_hand: torch.ops.by_hand.mul.default,
        "Python `custom_op`": python_custom_op(extension),
    }
    differentiable = routes | {by_hand: torch.ops.by_hand.mul_with_grad.default}
    columns = [
        time_calls(routes, grad=False),
        time_calls(differentiable, grad=True),
        time_calls(differentiable, grad=True, backward=True),
    ]
    header = ["No grad", "Forward with grad", "Forward and backward"]
    rows = [[name, *(column[name] for column in columns)] for name in routes]
    print_table("One call on 8 elements (µs)", ["Route", *header], rows)

    entry, builtin, packet, aten, _, custom = routes
    pairs = [(entry, builtin), (entry, custom), (packet, aten), (packet, by_hand)]
    rows = [[f"{a} against {b}", *(column[b] / column[a] for column in columns)] for a, b in pairs]
    print_table("Speed-up per call", ["Comparison", *header], rows)
    print_table(
        "Building one op and its backward (s)",
        ["`opbridge.load_source`", "`cpp_extension.load_inline`", "Speed-up"],
        [[our_seconds, their_seconds, their_seconds / our_seconds]],
    )
    report_ffi()
    report_packed()


def main() -> None:
    reports = {"cpu": report_cpu, "cuda": report_cuda}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=list(reports), default="cpu")
    report = reports[parser.parse_args().device]
    print_machine()
    report()


if __name__ == "__main__":
    main()
