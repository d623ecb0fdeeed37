// Grows a composite from its root, one stage at a time.
#pragma once

#include <cstddef>
#include <vector>

#include "graph/ir/uses.h"
#include "graph/offload/composite.h"

namespace opbridge {

struct Chain {
  Composite composite;
  /// The positions of the nodes that it would replace, in order.
  std::vector<std::size_t> nodes;
};

/// The composites that start at a node, shortest first. None swallows a value that anything else
/// reads. The first result keeps the root's shape, and its `base` is the last node's result, which
/// may be a reshaping of it.
[[nodiscard]] std::vector<Chain> chains_from(const Graph& graph, const Uses& uses,
                                             std::size_t node);

}  // namespace opbridge
