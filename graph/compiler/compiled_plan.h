// Turns a compiled graph into a Plan, for one set of input shapes.
#pragma once

#include "graph/codegen/target.h"
#include "graph/ir/graph.h"
#include "graph/runtime/framework.h"

namespace opbridge {

/// `kernels` may be null if no node is fused. The plan borrows nothing from the arguments.
[[nodiscard]] Plan plan_compiled_graph(const Graph& graph,
                                       const std::shared_ptr<const KernelSet>& kernels,
                                       const Extents& extents, const Framework& framework);

}  // namespace opbridge
