#pragma once

#include "graph/ir/graph.h"
#include "graph/runtime/framework.h"

namespace opbridge {

/// Runs the pure calls that depend on no argument, once, and makes their results constants.
///
/// A fill is kept, since kernels need no memory for one, and so is a call whose results are large
/// and far larger than its operands. Follow it with remove_dead_code.
[[nodiscard]] Graph fold_constants(Graph graph, const Framework& framework);

}  // namespace opbridge
