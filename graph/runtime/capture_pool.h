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
};

/// The caller owns the result.
using OpenCapturePool = CapturePool* (*)(int device, void* stream);

}  // namespace opbridge
