#pragma once

#include "graph/ir/graph.h"

namespace opbridge {

/// Makes each output dense, and the whole of one node's result that no other output shares. The new
/// value of an argument may keep its gaps.
///
/// So an argument, a constant, a slice and a value that is returned twice are copied. It must
/// follow every pass that merges or folds values.
[[nodiscard]] Graph isolate_outputs(Graph graph);

}  // namespace opbridge
