#pragma once

#include "graph/ir/graph.h"

namespace opbridge {

/// Lets a backend make one step of two of its own, where the second is the only reader of the
/// first's result. That value then never reaches memory.
[[nodiscard]] Graph join_steps(Graph graph);

}  // namespace opbridge
