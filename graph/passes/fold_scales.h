#pragma once

#include "graph/ir/graph.h"

namespace opbridge {

/// Folds constant scales and shifts of each channel into the layer before them.
///
///     c = convolution(x, w);  y = (c - mean) * inverse_deviation * gamma + beta
///     becomes one convolution, with other weights and a bias. That is batch-norm folding.
///
/// For float32 results on the CPU, where the weights are constants that no other layer shares and
/// no scale or shift is extreme. Run it after constant folding.
[[nodiscard]] Graph fold_scales(Graph graph, const Host& host);

}  // namespace opbridge
