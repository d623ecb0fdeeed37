// Products whose factors are narrower than their results.
//
// Such a call has arguments that its op does not know, and may have a weight of the narrow dtype.
// So a backend must take it, or `widen_products` must make it a plain call again.
#pragma once

#include <optional>
#include <string_view>

#include "graph/ir/graph.h"

namespace opbridge {

/// The dtype of the factors: bfloat16 or int8.
inline constexpr std::string_view kPrecisionArgument = "precision";
/// Optional. A float32 constant for each channel of a layer, by which its product is multiplied.
inline constexpr std::string_view kScalesArgument = "channel_scales";

/// Empty for a plain call.
[[nodiscard]] std::optional<DType> narrow_dtype(const Call& call);

/// Gives a plain call those arguments.
void make_narrow(const Graph& graph, Node& node, DType precision, std::optional<ValueId> scales);

}  // namespace opbridge
