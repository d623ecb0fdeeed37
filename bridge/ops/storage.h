// The memory behind tensors: allocates it for outputs, and checks that inputs have it.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>

#include "kernels/loader/host.h"
#include "kernels/signature/signature.h"

namespace opbridge {

/// The most that `allocate_tensor` can promise. CUDA's is that of PyTorch's caching allocator.
[[nodiscard]] inline std::size_t widest_alignment(c10::Device device) {
  return device.is_cpu() ? kMaxAlignment : 512;
}

/// Compact if `strides` is empty. `alignment` is a power of two, and is met up to the widest.
[[nodiscard]] at::Tensor allocate_tensor(c10::IntArrayRef shape, c10::IntArrayRef strides,
                                         c10::ScalarType dtype, c10::Device device,
                                         std::size_t alignment = kAlignment);

/// What one of torch.func's wrappers holds, or null for any other tensor.
[[nodiscard]] const at::Tensor* wrapped_by(const at::Tensor& tensor);
/// The tensor without all such wrappers. It lives as long as `tensor`.
[[nodiscard]] const at::Tensor& innermost(const at::Tensor& tensor);

/// False for a tensor that only stands for memory, such as a fake one or a wrapper.
[[nodiscard]] bool has_own_memory(const at::Tensor& tensor);

/// How much storage the tensor's elements need, and how much is there for them. FSDP and offloading
/// shrink a storage under its tensors. Both are 0 for a tensor with no elements.
[[nodiscard]] std::size_t bytes_needed(const at::Tensor& tensor);
[[nodiscard]] std::size_t bytes_held(const at::Tensor& tensor);

/// Throws Error, starting with `op`, unless the tensor's storage holds all its elements.
void check_storage(const std::string& op, const Parameter& parameter, const at::Tensor& tensor);

}  // namespace opbridge
