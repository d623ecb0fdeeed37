#pragma once

#include "graph/ir/graph.h"
#include "graph/runtime/framework.h"

namespace opbridge {

/// Turns the calls that copy a tensor and change a part of it into updates, which say just what
/// changes. Those are ops that write an argument, `index_put` and its kind, and the scatters into a
/// slice of a tensor that nothing reads afterwards.
///
/// Tracing writes a change to a view as a change to a copy, which is then put back. Here the steps
/// become one again:
///
///     a = index_copy(cache[3], 0, i, x);  b = select_scatter(cache, a, 0, 3)
///     b = index_copy_(cache[3], 0, i, x), an update of all of `cache`
///
/// Only isolate_outputs, fusion and place_writes understand updates, and the last must follow.
[[nodiscard]] Graph find_updates(Graph graph, const Framework& framework);

}  // namespace opbridge
