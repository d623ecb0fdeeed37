// Device code that is not part of a shared library: TVM's, and our own generated kernels.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <string_view>

#include "kernels/loader/cuda_driver.h"

namespace opbridge {

struct CudaGrid {
  std::array<std::uint32_t, 3> blocks{1, 1, 1};
  std::array<std::uint32_t, 3> threads{1, 1, 1};
  std::uint32_t shared_bytes = 0;
};

/// PTX, a cubin or a fatbin. It is loaded once on each device, when first used there, and is never
/// unloaded: queued work and users' captured graphs may outlive every owner that we know of.
/// Safe to use from any thread.
class CudaModule {
 public:
  static constexpr int kMostDevices = 64;

  class Function {
   public:
    Function(CudaModule& module, std::string name) : module_(module), name_(std::move(name)) {}

    /// Loads it on the stream's device now. False if the driver refuses the code.
    [[nodiscard]] bool loads(const CudaStream& stream);

    /// `arguments` points at each of the kernel's parameters. Throws Error on failure.
    void launch(const CudaStream& stream, const CudaGrid& grid, void** arguments);

   private:
    struct OnDevice {
      std::atomic<void*> handle = nullptr;
      std::atomic<std::uint32_t> shared_limit = 0;
    };

    OnDevice& state_on(const CudaStream& stream);
    void prepare(const CudaStream& stream, OnDevice& state, std::uint32_t shared_bytes);

    CudaModule& module_;
    std::string name_;
    std::array<OnDevice, kMostDevices> devices_;
  };

  /// The same object for the same bytes. Neither this nor `function` needs a driver.
  static CudaModule& of(std::string_view image);
  [[nodiscard]] Function& function(const std::string& name);

  /// Queues the zeroing of a 4-byte global. Its one copy on each device cannot serve two streams,
  /// so this throws Error on any but the first that asked.
  void clear_word(const CudaStream& stream, const char* name);

 private:
  /// The caller holds the mutex.
  void* handle_on(const CudaStream& stream);

  const char* image_ = nullptr;
  std::mutex mutex_;
  std::map<int, void*> handles_;
  std::map<int, void*> clearing_streams_;
  std::map<std::string, Function, std::less<>> functions_;
};

}  // namespace opbridge
