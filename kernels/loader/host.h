// All that the lower layers know of the framework: its memory, its threads and its streams.
#pragma once

#include <dlpack/dlpack.h>

#include <cstddef>
#include <cstdint>
#include <memory>

namespace opbridge {

/// What kernels may assume of compact tensors and of workspaces, in bytes.
inline constexpr std::size_t kAlignment = 64;

inline constexpr DLDevice kCpu{kDLCPU, 0};

/// Memory that goes back to the host when this is destroyed.
struct Buffer {
  void* data = nullptr;
  std::unique_ptr<void, void (*)(void*)> owner{nullptr, nullptr};
};

/// Every method may be called from any thread.
class Host {
 public:
  using RangeBody = void (*)(void* closure, std::int64_t begin, std::int64_t end);

  virtual ~Host() = default;

  /// Aligned to kAlignment, or throws. Device memory is tied to the device's current stream: it may
  /// be released while work queued there still uses it.
  [[nodiscard]] virtual Buffer allocate(std::size_t bytes, DLDevice device) const = 0;

  /// The most threads that `parallel_for` would use if called from here.
  [[nodiscard]] virtual int thread_count() const = 0;

  /// Covers [0, count) with disjoint ranges and waits for them. `body` must not throw.
  virtual void parallel_for(std::int64_t count, std::int64_t grain, RangeBody body,
                            void* closure) const = 0;

  /// Throws if the user has asked this thread to stop. A long run calls it between its steps.
  virtual void check_interrupt() const {}

  /// Those below are never asked about the CPU.
  [[nodiscard]] virtual void* current_stream(DLDevice device) const = 0;

  /// The ordinal of this thread's current GPU.
  [[nodiscard]] virtual int current_gpu() const = 0;

  /// Makes `device` this thread's current one, and returns the one that was.
  [[nodiscard]] virtual DLDevice exchange_device(DLDevice device) const = 0;

  /// Undoes that, without making a context on a GPU that the process has never used.
  virtual void restore_device(DLDevice device) const noexcept = 0;
};

}  // namespace opbridge
