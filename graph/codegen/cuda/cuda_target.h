// Kernels for a GPU: CUDA that NVRTC builds.
#pragma once

#include <memory>
#include <string>

#include "graph/codegen/target.h"
#include "kernels/loader/cuda_driver.h"

namespace opbridge {

[[nodiscard]] FusionPolicy cuda_fusion_policy();

/// For the stream's GPU, which must be current while it builds.
[[nodiscard]] std::unique_ptr<const Target> cuda_target(const CudaStream& stream);

/// As JSON, the graph's values and nodes, with each kernel's source and launches, so that tests can
/// run them on a CPU.
[[nodiscard]] std::string list_cuda_steps(const Graph& graph, const Extents& extents);

}  // namespace opbridge
