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

/// `arguments` are the inputs and the outputs. `slots` has one for each tensor among them.
inline void run_python_kernel(const Definition& definition, c10::Device device,
                              torch::jit::Stack arguments, std::span<const Slot> slots,
                              const Audit* audit) {
  auto slot = slots.begin();
  for (c10::IValue& argument : arguments) {
    argument = map_tensors(
        argument, [&](const at::Tensor& /*given*/) { return as_presented(*slot++, audit); });
  }
  const c10::DeviceGuard on_device(device);
  const BelowAutograd below;
  definition.python_kernels[device.is_cuda()](arguments);
}

}  // namespace opbridge
