// The one emulated device of the process. It serves one host function at a time.
#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "kernels/emulator/block.h"
#include "kernels/emulator/fault.h"
#include "kernels/emulator/fibers.h"
#include "kernels/emulator/memory.h"

namespace opbridge::emulator {

struct Configuration {
  dim3 blocks;
  dim3 threads;
  std::size_t shared_bytes;
};

struct Device {
  /// Whether this thread is in an exported host function, and so holds the mutex.
  static inline thread_local bool is_ours = false;

  /// Never destroyed: modules free their shared variables as the process ends.
  static Device& get() {
    static Device& device = *new Device;
    return device;
  }

  /// The first fault fails the call, even if the host function catches it.
  void record(const std::string& reason) {
    if (!fault) fault = reason;
  }

  std::recursive_mutex mutex;
  Memory memory;
  Clock clock;
  /// The arguments of one launch may make another.
  std::vector<Configuration> configurations;
  /// By `__global__` function.
  std::map<const void*, std::size_t> allowed_shared_bytes;
  /// By host function.
  std::map<const void*, std::uint64_t> calls;
  std::optional<std::string> fault;
};

[[nodiscard]] inline bool is_in_device_code() { return fibers.holds(__builtin_frame_address(0)); }

/// Runs something that only a host function may ask for.
template <class Work>
auto on_host(const char* deed, const Work& work) {
  if (is_in_device_code()) fault(concat(deed, " in device code, which is not emulated").c_str());
  if (!Device::is_ours) {
    stop("the module ", deed, " outside a function that OPBRIDGE_EXPORT_CUDA exports, or on ",
         "another thread, which is not emulated");
  }
  try {
    return work(Device::get());
  } catch (const Fault& error) {
    Device::get().record(error.what());
    throw;
  }
}

/// Runs something that only device code may ask for.
template <class Work>
auto on_device(const char* deed, const Work& work) {
  if (!is_in_device_code()) fault(concat(deed, ", which only device code can do").c_str());
  Block& block = Block::current();
  return block.guarded([&] { return work(block); });
}

}  // namespace opbridge::emulator
