// The CUDA source of one fused node, and how to launch it.
#pragma once

#include <cstdint>
#include <string>

#include "graph/codegen/cuda/cuda_tiling.h"
#include "graph/ir/graph.h"

namespace opbridge {

/// It takes the node's operands, its results and `sizes`. If its rows can be split, it then takes
/// a workspace, the number of shares, and the phase.
struct CudaKernel {
  /// Made from the text and the preamble, so kernels with one symbol are interchangeable.
  std::string symbol;
  std::string text;
  Sizes sizes;
  CudaTiling tiling;
};

/// What must come before the kernels in a source.
[[nodiscard]] std::string_view cuda_preamble();

/// No name from the graph appears in the text.
[[nodiscard]] CudaKernel generate_cuda_kernel(const Graph& graph, const Node& node);

}  // namespace opbridge
