#pragma once

#include "graph/ir/graph.h"

namespace opbridge {

/// Removes the pure nodes that no output depends on, and lets go of the constants that nothing
/// reads.
[[nodiscard]] Graph remove_dead_code(Graph graph);

}  // namespace opbridge
