#pragma once

#include "graph/ir/graph.h"

namespace opbridge {

/// Gives each root op, with as many of the stages after it as any backend accepts, to that backend.
///
///     c = convolution(x, w, b);  s = c + r;  y = relu(s)
///     All three become `conv2d_bias_add_relu`, unless something else reads `c` or `s`.
///
/// Constant weights are packed here, and dropped from the graph. Backends that the graph names in
/// `skipped` are not asked. `propagate_layouts` must follow.
[[nodiscard]] Graph offload(Graph graph, const Host& host);

}  // namespace opbridge
