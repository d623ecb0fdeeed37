// What CUDA's own functions ask of the device: memory, barriers and atomic operations.
#include <algorithm>
#include <cstring>

#include "kernels/emulator/device.h"

namespace opbridge::emulator {
namespace {

void before_atomic(Access access, const void* address, std::size_t bytes) {
  on_device("makes an atomic operation", [&](Block& block) {
    if (fibers.is_local(address)) stop("makes an atomic operation on a local variable");
    Device::get().memory.note_signal();
    block.access(access, address, bytes);
  });
}

void check_side(Memory& memory, const char* deed, const void* data, std::size_t bytes, Side side,
                bool is_written) {
  const Region* region = memory.find_global(data, 1, false);
  if (region == nullptr && side == Side::kEither) return;
  if (region == nullptr && side == Side::kSymbol && !is_written) return;  // A constant.
  if (region != nullptr && region->is_symbol() && side != Side::kSymbol) {
    stop(deed, "the host's address of ", region->name,
         ". Use cudaMemcpyToSymbol or cudaMemcpyFromSymbol");
  }
  if (memory.find_global(data, bytes, is_written) != nullptr) return;
  stop(deed, memory.explain_stray(data, bytes));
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
void free_global(void* data) noexcept {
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

void* allocate_variable(const char* name, const volatile void* first, std::size_t bytes,
                        std::size_t alignment, bool is_constant) {
  Device& device = Device::get();
  const std::scoped_lock lock(device.mutex);
  void* data = device.memory.allocate(
      is_constant ? Region::Kind::kConstant : Region::Kind::kVariable,
      concat(is_constant ? "__constant__ '" : "__device__ '", name, "'"), bytes, alignment);
  return std::memcpy(data, const_cast<const void*>(first), bytes);
}

void* dynamic_shared() { return Device::get().memory.dynamic_shared(); }

void copy(void* to, Side to_side, const void* from, Side from_side, std::size_t bytes) {
  if (bytes == 0) return;
  on_host("calls cudaMemcpy", [&](Device& device) {
    check_side(device.memory, "cudaMemcpy writes ", to, bytes, to_side, true);
    check_side(device.memory, "cudaMemcpy reads ", from, bytes, from_side, false);
    std::memmove(to, from, bytes);
  });
}

void fill(void* to, int byte, std::size_t bytes) {
  if (bytes == 0) return;
  on_host("calls cudaMemset", [&](Device& device) {
    check_side(device.memory, "cudaMemset writes ", to, bytes, Side::kDevice, true);
    std::memset(to, byte, bytes);
  });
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
