// A host for tests without PyTorch. Its "CUDA" devices are ordinary memory, and it keeps count.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <new>
#include <thread>
#include <vector>

#include "kernels/loader/host.h"

namespace opbridge::testing {

class FakeHost : public Host {
 public:
  static constexpr std::size_t kMemoryBytes = std::size_t{1} << 32;

  /// The stream of each device is the address of its element.
  static inline char streams[4] = {};
  /// If set, this thread's stream on every device.
  static inline thread_local void* chosen_stream = nullptr;
  static inline std::atomic<int> live_buffers = 0;

  int threads = 1;
  mutable std::atomic<int> allocations = 0;
  mutable std::atomic<DLDevice> last_allocation_device = kCpu;
  mutable std::atomic<int> current_device = 0;
  /// A bit for each GPU that has been selected, which would make a context there.
  mutable std::atomic<unsigned> contexts = 0;

  [[nodiscard]] Buffer allocate(std::size_t bytes, DLDevice device) const override {
    if (bytes > kMemoryBytes) throw std::bad_alloc();
    void* data = ::operator new(bytes, std::align_val_t{kAlignment});
    ++allocations;
    ++live_buffers;
    last_allocation_device = device;
    return {data, {data, [](void* memory) {
                     --live_buffers;
                     ::operator delete(memory, std::align_val_t{kAlignment});
                   }}};
  }

  [[nodiscard]] int thread_count() const override { return threads; }

  void parallel_for(std::int64_t count, std::int64_t grain, RangeBody body,
                    void* closure) const override {
    const std::int64_t share = std::max(grain, (count + threads - 1) / threads);
    std::vector<std::jthread> workers;
    for (std::int64_t begin = share; begin < count; begin += share) {
      workers.emplace_back(body, closure, begin, std::min(count, begin + share));
    }
    body(closure, 0, std::min(count, share));
  }

  [[nodiscard]] void* current_stream(DLDevice device) const override {
    return chosen_stream != nullptr ? chosen_stream : &streams[device.device_id];
  }

  [[nodiscard]] int current_gpu() const override { return current_device; }

  [[nodiscard]] DLDevice exchange_device(DLDevice device) const override {
    contexts |= 1U << device.device_id;
    return {device.device_type, current_device.exchange(device.device_id)};
  }

  void restore_device(DLDevice device) const noexcept override {
    current_device = device.device_id;
  }
};

}  // namespace opbridge::testing
