// Follows propagate_layouts. Moves roundings to bfloat16 to where they cost the least.
#pragma once

#include "graph/ir/graph.h"

namespace opbridge {

/// For a value that only bfloat16 products read, which round it anyway:
///
///     w16 = cast(w);  y = dense(x, w16)    an argument is rounded as it is packed, with no cast
///     h = dense(x, a);  y = dense(h, b)    h is stored as bfloat16, in half the memory
[[nodiscard]] Graph fuse_casts(Graph graph);

}  // namespace opbridge
