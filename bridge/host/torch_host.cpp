#include "bridge/host/torch_host.h"

#include <ATen/Parallel.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>

#include <atomic>

#include "bridge/host/convert.h"

#if AT_PARALLEL_OPENMP && !defined(_OPENMP)
#error "at::parallel_for is inline, and would run on one thread without OpenMP."
#endif

namespace opbridge {
namespace {

std::atomic<void (*)()> interrupt_check = nullptr;

/// Reaches CUDA only through PyTorch's registries, so the plugin loads where there is no driver.
class TorchHost final : public Host {
 public:
  [[nodiscard]] Buffer allocate(std::size_t bytes, DLDevice device) const override {
    c10::DataPtr memory;
    if (device.device_type == kDLCPU) {
      memory = c10::GetCPUAllocator()->allocate(bytes);
    } else {
      const c10::DeviceGuard guard(to_torch(device));
      memory = cuda_allocator()->allocate(bytes);
    }
    void* data = memory.get();
    return {data, std::move(memory.move_context())};
  }

  [[nodiscard]] int thread_count() const override {
    return at::in_parallel_region() ? 1 : at::get_num_threads();
  }

  void parallel_for(std::int64_t count, std::int64_t grain, RangeBody body,
                    void* closure) const override {
    at::parallel_for(0, count, grain,
                     [=](std::int64_t begin, std::int64_t end) { body(closure, begin, end); });
  }

  void check_interrupt() const override {
    if (const auto check = interrupt_check.load()) check();
  }

  [[nodiscard]] void* current_stream(DLDevice device) const override {
    return cuda().getStream(to_torch(device)).native_handle();
  }

  [[nodiscard]] int current_gpu() const override { return cuda().getDevice().index(); }

  [[nodiscard]] DLDevice exchange_device(DLDevice device) const override {
    return to_dlpack(cuda().exchangeDevice(to_torch(device)));
  }

  void restore_device(DLDevice device) const noexcept override {
    cuda().uncheckedSetDevice(to_torch(device));
  }

 private:
  static const c10::impl::DeviceGuardImplInterface& cuda() {
    return *c10::impl::getDeviceGuardImpl(c10::kCUDA);
  }
};

}  // namespace

// In PyTorch 2.11, c10::GetAllocator does not follow a change to another allocator, such as RMM's.
c10::Allocator* cuda_allocator() { return at::detail::getCUDAHooks().getCUDADeviceAllocator(); }

void set_interrupt_check(void (*check)()) { interrupt_check = check; }

const Host& torch_host() {
  static const auto* const host = new TorchHost;  // Never destroyed: threads may outlive main.
  return *host;
}

}  // namespace opbridge
