// Turns a compiled graph into a Plan, for one set of input shapes.
#pragma once

#include "graph/codegen/kernel_set.h"
#include "graph/ir/graph.h"
#include "graph/runtime/framework.h"

namespace opbridge {

/// The plan borrows nothing from the arguments.
[[nodiscard]] Plan plan_compiled_graph(const Graph& graph, const KernelSet& kernels,
                                       const Extents& extents, const Framework& framework);

}  // namespace opbridge
