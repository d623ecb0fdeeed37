// Kernels for a GPU: CUDA that NVRTC builds.
#pragma once

#include <memory>
#include <string>

#include "graph/codegen/target.h"

namespace opbridge {

/// For a GPU such as 90.
[[nodiscard]] std::unique_ptr<const Target> cuda_target(int capability);

/// As JSON, the graph's values and nodes, with each kernel's source and launches, so that tests can
/// run them on a CPU.
[[nodiscard]] std::string list_cuda_steps(const Graph& graph, const Extents& extents);

}  // namespace opbridge
