// What CUDA's own functions ask of the device: memory, barriers and atomic operations.
#include <algorithm>

#include "kernels/emulator/device.h"

namespace opbridge::emulator {
namespace {

void before_atomic(Access access, const void* address, std::size_t bytes) {
  on_device("makes an atomic operation", [&](Block& block) {
    if (fibers.is_local(address)) stop("makes an atomic operation on a local variable");
    block.access(access, address, bytes);
  });
}

}  // namespace

void fault(const char* reason) {
  if (is_in_device_code()) Block::current().guarded([&] { stop(reason); });
  const std::string message = concat("host code ", reason);
  if (Device::is_ours) Device::get().record(message);
  stop(message);
}

void fail_if_on_device(const char* message) {
  if (is_in_device_code()) Block::current().guarded([&] { stop("fails: ", message); });
}

void* allocate_global(std::size_t bytes) {
  return on_host("calls cudaMalloc", [&](Device& device) {
    return device.memory.allocate(Region::Kind::kGlobal, "memory from cudaMalloc", bytes, 1);
  });
}

/// A destructor may call it, so it throws nothing and needs no call to be under way.
void free_global(void* data) {
  Device& device = Device::get();
  const std::scoped_lock lock(device.mutex);
  if (data == nullptr || device.memory.release(data) || !Device::is_ours) return;
  device.record("cudaFree gets an address that cudaMalloc did not give, or that is already free");
}

void* allocate_shared(const char* name, std::size_t bytes, std::size_t alignment) {
  Device& device = Device::get();
  const std::scoped_lock lock(device.mutex);
  // The first use of one that is too large is refused, so most of that need not exist.
  return device.memory.allocate(Region::Kind::kShared, concat("shared '", name, "'"),
                                std::min(bytes, 16 * kMostSharedBytes), alignment);
}

void free_shared(void* data) noexcept { free_global(data); }

void* dynamic_shared() { return Device::get().memory.dynamic_shared(); }

bool is_global(const void* data, std::size_t bytes, bool is_written) {
  return on_host("copies memory through CUDA", [&](Device& device) {
    return device.memory.find_global(data, bytes, is_written) != nullptr;
  });
}

void require_global(const char* function, const void* data, std::size_t bytes, bool is_written) {
  if (is_global(data, bytes, is_written)) return;
  fault(concat("calls ", function, ", which ", is_written ? "writes " : "reads ",
               Device::get().memory.explain_stray(data, bytes))
            .c_str());
}

unsigned meet_block(bool vote, Place place) {
  return on_device("waits at a barrier",
                   [&](Block& block) { return block.meet_block(vote, place); });
}

void meet_warp(const char* function, unsigned mask, std::uint64_t value, Place place,
               Lanes& lanes) {
  on_device("waits for a warp",
            [&](Block& block) { block.meet_warp(function, mask, value, place, lanes); });
}

void fence() {
  on_device("makes a fence", [](Block& block) { block.fence(); });
}

void before_accumulating(const void* address, std::size_t bytes) {
  before_atomic(Access::kAccumulate, address, bytes);
}

void before_exchanging(const void* address, std::size_t bytes) {
  before_atomic(Access::kExchange, address, bytes);
}

}  // namespace opbridge::emulator
