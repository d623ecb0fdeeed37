#pragma once

#include "graph/ir/graph.h"

namespace opbridge {

/// Removes each pure call that repeats an earlier one. Its results become views of that one's.
[[nodiscard]] Graph merge_common_subexpressions(Graph graph);

}  // namespace opbridge
