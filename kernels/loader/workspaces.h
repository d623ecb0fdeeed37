// Scratch memory for kernels, kept from one kernel to the next.
#pragma once

#include <cstddef>
#include <mutex>
#include <vector>

#include "kernels/loader/host.h"

namespace opbridge {

/// What kernels from TVM 0.7 to 0.9 assume, in bytes. No other kernel assumes more than kAlignment.
inline constexpr std::size_t kWidestAlignment = 128;

/// `Host::allocate` for a power of two that may exceed kAlignment. `data` is never null.
[[nodiscard]] Buffer allocate_aligned(const Host& host, std::size_t bytes, std::size_t alignment,
                                      DLDevice device);

/// Holds no more blocks than were ever in use at once. One object serves the CPU and one GPU.
class Workspaces {
 public:
  /// Aligned to kWidestAlignment. This and `give_back` may be called from any thread.
  [[nodiscard]] void* take(const Host& host, std::size_t bytes, DLDevice device);

  /// False if `data` is not a block in use.
  bool give_back(void* data);

  /// For use between kernels, when no other thread is at work.
  void give_back_all() {
    if (in_use_ == 0) return;
    for (Block& block : blocks_) block.in_use = false;
    in_use_ = 0;
  }

 private:
  struct Block {
    Buffer buffer;
    std::size_t bytes = 0;
    bool in_use = false;
    DLDeviceType device_type = kDLCPU;
  };

  Block& best_idle_block(std::size_t bytes, DLDeviceType device_type);

  std::mutex mutex_;
  std::vector<Block> blocks_;
  std::size_t in_use_ = 0;
};

}  // namespace opbridge
