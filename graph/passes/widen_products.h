// Follows offload. Makes plain calls of the narrow products that no backend took.
#pragma once

#include "graph/ir/graph.h"

namespace opbridge {

/// A narrow weight becomes a wide constant. Factors of a bfloat16 product are still rounded to
/// that, while those of an int8 product are not quantised.
[[nodiscard]] Graph widen_products(Graph graph, const Host& host);

}  // namespace opbridge
