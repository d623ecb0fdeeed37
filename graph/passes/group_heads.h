#pragma once

#include "graph/ir/graph.h"

namespace opbridge {

/// Lets attention read keys and values that several heads share, in place of repeated copies.
///
///     k2 = k[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2);  attention(q, k2, v2)
///     becomes attention(q, k, v), if `v2` repeats `v` in the same way.
///
/// Follow it with remove_dead_code.
[[nodiscard]] Graph group_heads(Graph graph);

}  // namespace opbridge
