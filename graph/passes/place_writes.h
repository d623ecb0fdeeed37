#pragma once

#include <cstddef>

#include "graph/ir/graph.h"

namespace opbridge {

/// Gives a `home` to each update's result, and to the new value of each argument that is written.
///
///     k2 = index_copy_(k, i, x);  y = attention(q, k2, v)     `k2` takes the memory of `k`
///     k2 = index_copy_(k, i, x);  y = k2 - k                  `k` is copied, and `k2` copied back
///     p2 = p - 0.1 * g                                        `p2` is stored straight into `p`
///
/// A value takes over another's memory only if no later node reads that. So this must be the last
/// pass that adds, removes or moves nodes. With `lowers`, the copies that it adds are Fused nodes.
[[nodiscard]] Graph place_writes(Graph graph, bool lowers);

/// Whether the node reads the memory of `home` only at the points where it stores a result, so that
/// the result could take that memory.
[[nodiscard]] bool may_overwrite(const Graph& graph, const Node& node, std::size_t result,
                                 ValueId home);

}  // namespace opbridge
