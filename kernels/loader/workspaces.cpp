#include "kernels/loader/workspaces.h"

#include <algorithm>
#include <cstdint>
#include <new>

namespace opbridge {

Buffer allocate_aligned(const Host& host, std::size_t bytes, std::size_t alignment,
                        DLDevice device) {
  if (alignment <= kAlignment) return host.allocate(std::max<std::size_t>(bytes, 1), device);
  if (bytes > SIZE_MAX - alignment) throw std::bad_alloc();
  Buffer buffer = host.allocate(bytes + alignment - kAlignment, device);
  const std::size_t padding = -reinterpret_cast<std::uintptr_t>(buffer.data) & (alignment - 1);
  buffer.data = static_cast<char*>(buffer.data) + padding;
  return buffer;
}

/// The smallest that is large enough, or else the largest, which the caller then grows.
Workspaces::Block& Workspaces::best_idle_block(std::size_t bytes, DLDeviceType device_type) {
  Block* best = nullptr;
  for (Block& block : blocks_) {
    if (block.in_use || block.device_type != device_type) continue;
    if (best == nullptr ||
        (best->bytes < bytes ? block.bytes > best->bytes
                             : block.bytes >= bytes && block.bytes < best->bytes)) {
      best = &block;
    }
  }
  return best != nullptr ? *best : blocks_.emplace_back();
}

void* Workspaces::take(const Host& host, std::size_t bytes, DLDevice device) {
  bytes = std::max<std::size_t>(bytes, 1);
  const std::scoped_lock lock(mutex_);
  Block& block = best_idle_block(bytes, device.device_type);
  if (block.bytes < bytes) {
    block = {.device_type = device.device_type};
    block.buffer = allocate_aligned(host, bytes, kWidestAlignment, device);
    block.bytes = bytes;
  }
  block.in_use = true;
  ++in_use_;
  return block.buffer.data;
}

bool Workspaces::give_back(void* data) {
  const std::scoped_lock lock(mutex_);
  for (Block& block : blocks_) {
    if (!block.in_use || block.buffer.data != data) continue;
    block.in_use = false;
    --in_use_;
    return true;
  }
  return false;
}

}  // namespace opbridge
