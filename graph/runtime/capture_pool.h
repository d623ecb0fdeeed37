// The framework's part in capturing CUDA graphs.
#pragma once

#include <functional>

namespace opbridge {

/// Device memory whose addresses stay valid, and serve nothing but captures, while this lives.
class CapturePool {
 public:
  virtual ~CapturePool() = default;

  /// Runs `work` with the pool's stream current, and with that stream's memory taken from the pool.
  /// Restores both afterwards, also if `work` throws.
  virtual void serve(const std::function<void()>& work) = 0;

  /// Gives the device back what the framework has cached outside its pools. The allocator cannot do
  /// that by itself during a capture.
  virtual void release_cached_memory() = 0;

  /// Whether the framework goes on giving this memory to work on the pool's stream after the pool
  /// has gone. Another pool's captures on that stream would then hold addresses that they don't
  /// own.
  [[nodiscard]] virtual bool stays_tied_to_its_stream() const = 0;
};

/// The caller owns the result.
using OpenCapturePool = CapturePool* (*)(int device, void* stream);

}  // namespace opbridge
