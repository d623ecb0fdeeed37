#pragma once

#include <span>

#include "graph/passes/partition.h"

namespace opbridge {

/// Replaces each group of Fused nodes by one, which stores the values that other nodes
/// read or that the graph returns. `groups` is this graph's partition.
[[nodiscard]] Graph fuse(Graph graph, std::span<const Group> groups);

}  // namespace opbridge
