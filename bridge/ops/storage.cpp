#include "bridge/ops/storage.h"

#include <ATen/EmptyTensor.h>
#include <ATen/functorch/BatchedTensorImpl.h>
#include <ATen/functorch/TensorWrapper.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>

#include <bit>
#include <cstdlib>

#include "bridge/host/torch_host.h"
#include "kernels/base/error.h"
#include "kernels/base/layout.h"

namespace opbridge {
namespace {

/// A padded block would not do. PyTorch takes an output to start where its storage does, and a
/// storage that is cloned lazily to start where its block does.
class AlignedCpuAllocator final : public c10::Allocator {
 public:
  static c10::Allocator* get(std::size_t alignment) {
    static auto* const all = [] {  // Never destroyed: storages point at them.
      auto* made = new std::array<AlignedCpuAllocator, std::bit_width(kMaxAlignment)>;
      for (std::size_t power = 0; power < made->size(); ++power)
        (*made)[power].alignment_ = std::size_t{1} << power;
      return made;
    }();
    return &all->at(std::countr_zero(alignment));
  }

  c10::DataPtr allocate(std::size_t bytes) override {
    void* data = nullptr;
    TORCH_CHECK_WITH(OutOfMemoryError, bytes == 0 || posix_memalign(&data, alignment_, bytes) == 0,
                     "opbridge: there is not enough memory for a tensor of ", bytes, " bytes.");
    c10::profiledCPUMemoryReporter().New(data, bytes);
    return {data, data, release, c10::kCPU};
  }

  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  static void release(void* data) {
    if (data == nullptr) return;
    c10::profiledCPUMemoryReporter().Delete(data);
    std::free(data);  // NOLINT(*-no-malloc)
  }

  std::size_t alignment_ = 0;
};

}  // namespace

at::Tensor allocate_tensor(c10::IntArrayRef shape, c10::IntArrayRef strides, c10::ScalarType dtype,
                           c10::Device device, std::size_t alignment) {
  const auto from = [&](c10::Allocator* allocator, c10::DispatchKeySet keys) {
    return strides.empty()
               ? at::detail::empty_generic(shape, allocator, keys, dtype, std::nullopt)
               : at::detail::empty_strided_generic(shape, strides, allocator, keys, dtype);
  };
  if (device.is_cpu()) {
    return from(
        alignment <= kAlignment ? c10::GetCPUAllocator() : AlignedCpuAllocator::get(alignment),
        c10::DispatchKeySet(c10::DispatchKey::CPU));
  }
  const c10::DeviceGuard guard(device);
  return from(cuda_allocator(), c10::DispatchKeySet(c10::DispatchKey::CUDA));
}

const at::Tensor* wrapped_by(const at::Tensor& tensor) {
  if (const auto* batched = at::functorch::maybeGetBatchedImpl(tensor)) return &batched->value();
  const auto* tracked = at::functorch::maybeGetTensorWrapper(tensor);
  return tracked == nullptr ? nullptr : &tracked->value();
}

const at::Tensor& innermost(const at::Tensor& tensor) {
  const at::Tensor* held = &tensor;
  while (const at::Tensor* inner = wrapped_by(*held)) held = inner;
  return *held;
}

bool has_own_memory(const at::Tensor& tensor) {
  using enum c10::DispatchKey;
  const c10::DispatchKeySet keys = tensor.key_set();
  return tensor.has_storage() && (keys.has(CPU) || keys.has(CUDA)) && !keys.has(Python) &&
         !keys.has(Functionalize) && !keys.has(ZeroTensor);
}

std::size_t bytes_needed(const at::Tensor& tensor) {
  if (tensor.numel() == 0) return 0;
  const std::int64_t item = tensor.element_size();
  const std::int64_t span = tensor.is_contiguous()
                                ? tensor.numel() * item
                                : bytes_spanned({nullptr, item, tensor.sizes(), tensor.strides()});
  return static_cast<std::size_t>(tensor.storage_offset() * item + span);
}

std::size_t bytes_held(const at::Tensor& tensor) {
  if (tensor.numel() == 0) return 0;
  return tensor.storage().data() == nullptr ? 0 : tensor.storage().nbytes();
}

void check_storage(const std::string& op, const Parameter& parameter, const at::Tensor& tensor) {
  const std::size_t needed = bytes_needed(tensor);
  const std::size_t held = bytes_held(tensor);
  if (held >= needed) return;
  refuse(op, ": '", parameter.name, "' needs ", needed, " bytes of its storage, which has ", held,
         ". It was freed or shrunk, as by offloading. Restore it before the call.");
}

}  // namespace opbridge
