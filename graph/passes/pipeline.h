// The passes, in order. Those that the graph names in `skipped` are left out.
#pragma once

#include <functional>
#include <string_view>

#include "graph/ir/graph.h"
#include "graph/passes/fusion_policy.h"
#include "graph/runtime/framework.h"

namespace opbridge {

/// Gets the graph after each pass, with that pass's name. May be empty.
using PassWatcher = std::function<void(std::string_view, const Graph&)>;

/// Everything before fusion. Throws Error if `skipped` names no pass.
[[nodiscard]] Graph simplify(Graph graph, const Framework& framework, const PassWatcher& watch);

/// Each finishes a simplified graph. The result of the second runs with no generated code.
[[nodiscard]] Graph fuse_kernels(Graph graph, const FusionPolicy& policy, const PassWatcher& watch);
[[nodiscard]] Graph leave_unfused(Graph graph, const PassWatcher& watch);

}  // namespace opbridge
