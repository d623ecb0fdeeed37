// What graphs need of PyTorch's CUDA side, beyond the host interface.
#pragma once

#include "graph/runtime/capture_pool.h"

namespace opbridge {

/// Has PyTorch set up its allocator and streams. False if it sees no GPU.
[[nodiscard]] bool start_cuda();

/// Throws Error if opbridge was built without them.
[[nodiscard]] OpenCapturePool torch_capture_pools();

}  // namespace opbridge
