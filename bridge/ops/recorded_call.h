// A kernel call that has been checked and packed once, and can be made again on other memory.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "bridge/ops/operator.h"

namespace opbridge {

struct RecordedCall {
  struct Tensor {
    /// Among the kernel's arguments.
    std::size_t argument = 0;
    /// What was passed, for the recorder to recognise. It may be gone.
    const c10::TensorImpl* given = nullptr;
    /// As the kernel saw it. Its shape and strides are those below.
    DLTensor view{};
    std::vector<std::int64_t> shape;
    std::vector<std::int64_t> strides;
    std::size_t bytes = 0;
    std::size_t alignment = 1;
  };

  Kernel kernel;
  std::vector<OpbridgeValue> values;
  std::vector<int> codes;
  std::vector<Tensor> tensors;
};

/// As run_kernel, but it fills those of `outputs` that are defined, which are by the signature's
/// outputs, in place of new tensors. Gives a record unless the call needed more than the kernel,
/// such as a copy of a tensor.
std::optional<RecordedCall> run_kernel_into(const Invocation& call,
                                            std::span<const at::Tensor> outputs);

}  // namespace opbridge
