// The native backend's matmul as a private op, for Python code that fills its own buffers.
#include <ATen/core/Tensor.h>
#include <ATen/core/stack.h>
#include <torch/library.h>

#include "bridge/host/torch_host.h"
#include "graph/offload/native/matmul.h"

namespace opbridge {
namespace {

cpu::Matrix float_matrix(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.dim() == 2, "opbridge::_matmul_: give matrices.");
  return {tensor.const_data_ptr<float>(), tensor.stride(0), tensor.stride(1)};
}

/// out = a @ b + start, where `start` is a row, `out` itself, or absent.
void multiply_into(const c10::OperatorHandle& /*op*/, torch::jit::Stack* stack) {
  const auto start = torch::jit::pop(*stack).toOptional<at::Tensor>();
  const at::Tensor b = torch::jit::pop(*stack).toTensor();
  const at::Tensor a = torch::jit::pop(*stack).toTensor();
  const at::Tensor out = torch::jit::pop(*stack).toTensor();
  const cpu::Matrix left = float_matrix(a);
  const cpu::Matrix right = float_matrix(b);
  const cpu::Matrix result = float_matrix(out);
  TORCH_CHECK(a.size(1) == b.size(0) && out.size(0) == a.size(0) && out.size(1) == b.size(1) &&
                  (result.column_stride == 1 || out.size(1) == 1 || out.numel() == 0),
              "opbridge::_matmul_: the shapes do not agree, or the result's rows have gaps.");
  cpu::Matmul problem{.m = a.size(0),
                      .n = b.size(1),
                      .k = a.size(1),
                      .a = left,
                      .c = out.data_ptr<float>(),
                      .c_row_stride = result.row_stride};
  if (start && start->is_same(out)) {
    problem.epilogue = {.residual = result.data, .residual_stride = result.row_stride};
  } else if (start) {
    TORCH_CHECK(start->is_contiguous() && start->numel() == problem.n,
                "opbridge::_matmul_: 'start' must be the result or one compact row.");
    problem.epilogue.bias = start->const_data_ptr<float>();
  }
  cpu::matmul(cpu::Machine(torch_host()), problem, right);
}

TORCH_LIBRARY_FRAGMENT(opbridge, library) {
  library.def("_matmul_(Tensor(a!) out, Tensor a, Tensor b, Tensor? start) -> ()");
  library.impl("_matmul_", c10::kCPU, torch::CppFunction::makeFromBoxedFunction<multiply_into>());
}

}  // namespace
}  // namespace opbridge
