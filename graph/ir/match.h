// Finds a call's row in the op table, and infers its types from that row.
#pragma once

#include "graph/ir/graph.h"

namespace opbridge {

/// Sets the call's `match`, or else its `reason`. A call matches only if the dtype and shape that
/// its row gives are those that were traced, so a gap in the table costs speed and nothing else.
void match_call(const Graph& graph, Node& node);

/// The dtype in which generated code holds values of `dtype`.
[[nodiscard]] DType register_type(DType dtype);

// The rest are for nodes that have a match.

/// The points that the node visits: the shape of a reduction's operand, or else of the result.
[[nodiscard]] const Sizes& space_of(const Graph& graph, const Node& node);

/// The strides by the axes of that space, of one of the match's tensor operands and of the result.
[[nodiscard]] Sizes operand_strides(const Graph& graph, const Node& node, std::size_t operand);
[[nodiscard]] Sizes result_strides(const Graph& graph, const Node& node);

/// Whether the result is one number throughout, which its readers can compute for themselves.
[[nodiscard]] bool is_fill(const Node& node);

/// Whether an operand is one of a matmul's two factors.
[[nodiscard]] inline bool is_factor(const Match& match, std::size_t operand) {
  return match.row->gathering == Gathering::kMatmul && operand < 2;
}

}  // namespace opbridge
