// Calls a kernel that is a Python function, with tensors that show what a compiled one would see.
#pragma once

#include <c10/core/DeviceGuard.h>

#include "bridge/ops/audit.h"
#include "bridge/steps/tensors.h"

namespace opbridge {

/// It sees `...` as one axis, and strides always.
inline constexpr Variant kPythonVariant{.kernel = {.takes_context = true}, .leading_rank = 1};

/// It shares the storage, so a function may keep it. It has no history.
inline at::Tensor as_presented(const Slot& slot, const Audit* audit) {
  const at::Tensor& seen = slot.copy.defined() ? slot.copy : *slot.tensor;
  const c10::Storage& storage = (audit == nullptr ? seen : audit->memory_of(slot)).storage();
  const DLTensor& view = slot.view;
  const std::int64_t bytes = seen.numel() == 0 ? 0
                                               : static_cast<const char*>(view.data) -
                                                     static_cast<const char*>(storage.data());
  const auto rank = static_cast<std::size_t>(view.ndim);
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(storage),
      c10::DispatchKeySet(seen.is_cpu() ? c10::DispatchKey::CPU : c10::DispatchKey::CUDA),
      seen.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(c10::IntArrayRef(view.shape, rank),
                                                      c10::IntArrayRef(view.strides, rank),
                                                      bytes / seen.element_size());
  return tensor;
}

inline bool is_as_presented(const at::Tensor& tensor, const DLTensor& view) {
  const auto rank = static_cast<std::size_t>(view.ndim);
  return tensor.sizes() == c10::IntArrayRef(view.shape, rank) &&
         (tensor.numel() == 0 || (tensor.const_data_ptr() == view.data &&
                                  tensor.strides() == c10::IntArrayRef(view.strides, rank)));
}

/// `arguments` are the inputs and the outputs. `slots` has one for each tensor among them.
inline void run_python_kernel(const Definition& definition, c10::Device device,
                              torch::jit::Stack arguments, std::span<const Slot> slots,
                              const Audit* audit) {
  c10::SmallVector<at::Tensor, 12> seen;
  for (c10::IValue& argument : arguments) {
    argument = map_tensors(argument, [&](const at::Tensor& /*given*/) {
      return seen.emplace_back(as_presented(slots[seen.size()], audit));
    });
  }
  const c10::DeviceGuard on_device(device);
  const BelowAutograd below;
  definition.python_kernels[device.is_cuda()](arguments);
  for (std::size_t at = 0; at < slots.size(); ++at) {
    if (!slots[at].written || is_as_presented(seen[at], slots[at].view)) continue;
    refuse(definition.name, ": its kernel resized or replaced '", slots[at].parameter->name,
           "', as `out=` does for a result of another shape. Write it in the shape that it has.");
  }
}

}  // namespace opbridge
