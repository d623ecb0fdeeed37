// The memory of all the captures that replay on one stream.
//
// They never overlap in time, so they can share a pool. But a pool gives nothing back while any of
// its captures lives, so one that kept growing would hold every size that it had ever served. A
// capture therefore joins only a pool that was opened for one at least as large:
//
//     captures of 100, 60 and 90 MB     one pool
//     captures of 60, 90 and 100 MB     three, and each goes with the last capture that uses it
#pragma once

#include <atomic>
#include <list>
#include <memory>
#include <mutex>

#include "graph/runtime/capture_pool.h"
#include "kernels/loader/cuda_driver.h"

namespace opbridge {

class CaptureLane {
 public:
  /// A pool, with a capturing stream of its own, since PyTorch keeps cuBLAS's workspace by stream.
  struct Pool {
    std::unique_ptr<CapturePool> memory;
    std::size_t bytes = 0;
    void* capture_stream = nullptr;
    /// An event. Record it after the last work of each replay.
    void* last_use = nullptr;
  };

  /// It lasts as long as the process.
  [[nodiscard]] static CaptureLane& of(const CudaStream& stream);

  /// For a capture that needs about `bytes`. The caller holds the mutex. Letting go needs no lock.
  [[nodiscard]] std::shared_ptr<Pool> pool_for(std::size_t bytes, int device, OpenCapturePool open);

  /// Held from copying a replay's inputs until its outputs are copied, and during a capture.
  std::mutex mutex;

 private:
  /// The framework may still know a stream, so it is never destroyed. It serves the next pool,
  /// unless the last one stays tied to it.
  struct Slot : Pool {
    std::weak_ptr<Pool> shared;
    std::atomic<bool> is_taken = false;
  };

  static void vacate(Slot* slot);
  Slot& idle_slot();

  std::list<Slot> slots_;
};

}  // namespace opbridge
