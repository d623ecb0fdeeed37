// The one emulated device of the process. It serves one host function at a time.
#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "kernels/emulator/block.h"
#include "kernels/emulator/fault.h"
#include "kernels/emulator/fibers.h"
#include "kernels/emulator/memory.h"
#include "kernels/emulator/stray_calls.h"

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
  StrayCalls stray_calls;
};

[[nodiscard]] inline bool is_in_device_code() { return fibers.holds(__builtin_frame_address(0)); }

/// Runs something that only a host function may ask for. The module must be the caller's caller.
template <class Work>
[[gnu::always_inline]] inline auto on_host(const char* deed, const Work& work) {
  if (is_in_device_code()) fault(concat(deed, " in device code, which is not emulated").c_str());
  if (!Device::is_ours) {
    Device::get().stray_calls.note(__builtin_return_address(0), deed);
    return std::invoke_result_t<Work, Device&>();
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
