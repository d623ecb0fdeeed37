#pragma once

#include "graph/ir/graph.h"

namespace opbridge {

/// Where a written argument has gaps, gives the results of `index_put` and its kind on it the same
/// strides. Tracing makes them dense, and they could then not be made in place.
///
///     k = both[:, 0];  k2 = index_copy(k, 1, i, x)     `k2` and its views get the strides of `k`
///
/// It must come before the passes that choose by strides.
[[nodiscard]] Graph keep_gaps(Graph graph);

}  // namespace opbridge
