#pragma once

#include "graph/ir/graph.h"

namespace opbridge {

/// Merges dense layers with constant weights that read the same input into one wider layer.
///
///     q = addmm(bq, x, wq);  k = addmm(bk, x, wk);  v = addmm(bv, x, wv)
///     All three become views of one product's columns.
///
/// A layer stays apart if merging would cost a copy of its result, or, unless it has one row, a
/// stage that a backend could have fused with it. For float32 results on the CPU.
[[nodiscard]] Graph merge_siblings(Graph graph, const Host& host);

}  // namespace opbridge
