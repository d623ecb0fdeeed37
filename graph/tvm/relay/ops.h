// Relay's operators, and the composites that TVM makes of them for BNNS and oneDNN, as ATen calls.
#pragma once

#include <vector>

#include "graph/ir/graph.h"
#include "graph/tvm/region.h"

namespace opbridge {

/// Appends the calls that compute one float32 kernel, and returns its results. Throws Error if the
/// kernel or one of its attributes is unknown, or if its attributes and shapes do not fit each
/// other.
[[nodiscard]] std::vector<ValueId> add_relay_kernel(Graph& graph, const Region::Node& kernel,
                                                    std::vector<ValueId> inputs);

}  // namespace opbridge
