// What `explain()` says of a compiled graph.
#pragma once

#include <string>

#include "graph/compiler/prepared_graph.h"

namespace opbridge {

/// A line for the whole graph, and one for each step. `extents` are those of a run, if there has
/// been one or none can vary; the sizes are then given too.
[[nodiscard]] std::string explain_graph(const PreparedGraph& prepared, const Extents* extents,
                                        bool shapes_vary);

}  // namespace opbridge
