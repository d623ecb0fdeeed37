#pragma once

#include "graph/ir/graph.h"
#include "graph/passes/fusion_policy.h"

namespace opbridge {

/// Splits a sum down the columns in two, if the first part can then share a kernel that
/// reduces along the rows.
///
///     dx = f(g, x, sum(g * x, 1));  dw = sum(g * x, 0)          a norm's backward
///     becomes  partial = the sums of `g * x` over each block of rows;  dw = sum(partial, 0)
///
/// The first part works row by row, so `partition` can put it into the kernel for `dx`, and `g` and
/// `x` are read once. Run it after `lower`.
[[nodiscard]] Graph split_column_sums(Graph graph, const FusionPolicy& policy);

}  // namespace opbridge
