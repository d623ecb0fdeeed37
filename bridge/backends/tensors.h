// Between the tensors of a backend step and PyTorch's.
#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/loader/host.h"

namespace opbridge {

/// A view of a step's operand. It owns nothing, so it must not outlive the step.
[[nodiscard]] at::Tensor borrow_tensor(const DLTensor& tensor);

/// Memory that holds `result` in the layout `wanted`, and that nothing else refers to: its own if
/// possible, or else a copy. Throws Error, naming `op`, if its dtype, device or shape is another.
[[nodiscard]] Buffer take_memory(at::Tensor result, const DLTensor& wanted, const std::string& op);

}  // namespace opbridge
