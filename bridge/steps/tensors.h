// Between the tensors of a backend step and PyTorch's.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>

#include "kernels/loader/host.h"

namespace opbridge {

/// While one lives, this thread's calls see neither autograd nor autocast.
class BelowAutograd {
  c10::impl::ExcludeDispatchKeyGuard excluded_{c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                               c10::autocast_dispatch_keyset};
  c10::AutoGradMode no_grad_{false};
};

/// Where `strides` give several elements one place, it gets the value of any of them.
[[nodiscard]] at::Tensor copy_with_strides(at::Tensor from, c10::IntArrayRef strides);

/// A view of a step's operand. It owns nothing, so it must not outlive the step.
[[nodiscard]] at::Tensor borrow_tensor(const DLTensor& tensor);

/// Memory that holds `result` in the layout `wanted`, and that nothing else refers to: its own if
/// possible, or else a copy. Throws Error, naming `op`, if its dtype, device or shape is another.
[[nodiscard]] Buffer take_memory(at::Tensor result, const DLTensor& wanted, const std::string& op);

}  // namespace opbridge
