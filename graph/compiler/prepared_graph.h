// An imported graph after its passes, with the code for its kernels.
#pragma once

#include <memory>

#include "graph/bundle/bundle.h"
#include "graph/codegen/target.h"
#include "graph/passes/pipeline.h"

namespace opbridge {

struct PreparedGraph {
  Graph graph;
  /// Null if the graph was left unfused.
  std::shared_ptr<const KernelSet> kernels;
};

/// Takes the code from `bundle` if that has any which fits, or else builds it. With no compiler it
/// warns, and leaves the graph unfused. For a GPU, the constants are copied to the graph's device.
[[nodiscard]] std::shared_ptr<const PreparedGraph> prepare(Graph graph, const Framework& framework,
                                                           const Bundle* bundle,
                                                           const PassWatcher& watch);

}  // namespace opbridge
