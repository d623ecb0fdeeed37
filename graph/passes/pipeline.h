// The passes, in order. Those that the graph names in `skipped` are left out.
#pragma once

#include <functional>
#include <string_view>

#include "graph/ir/graph.h"
#include "graph/runtime/framework.h"

namespace opbridge {

/// Gets the graph after each pass, with that pass's name. May be empty.
using PassWatcher = std::function<void(std::string_view, const Graph&)>;

/// Everything before fusion. The result can run as it is, with no generated code.
/// Throws Error if `skipped` names no pass.
[[nodiscard]] Graph simplify(Graph graph, const Framework& framework, const PassWatcher& watch);

/// Partitions and fuses a simplified graph.
[[nodiscard]] Graph fuse_kernels(Graph graph, const PassWatcher& watch);

}  // namespace opbridge
