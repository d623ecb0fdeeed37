// Whether a traced graph is right for the shapes of one run. Both take the graph as it was
// imported.
#pragma once

#include <optional>
#include <string>

#include "graph/ir/graph.h"

namespace opbridge {

/// Empty if the shapes agree with each other and with what tracing assumed, or else how they fail
/// to.
[[nodiscard]] std::optional<std::string> find_misfit(const Graph& graph, const Extents& extents);

/// Throws Error if a size is negative, or if a view would read what is not its own.
void check_views(const Graph& graph, const Extents& extents);

}  // namespace opbridge
