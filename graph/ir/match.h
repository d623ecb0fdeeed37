// Finds a call's row in the op table, and infers its types from that row.
#pragma once

#include "graph/ir/graph.h"

namespace opbridge {

/// Sets the call's `traits`, and its `match` or else its `reason`. A call matches only if the dtype
/// and shape that its row gives are those that were traced, so a gap in the table costs speed and
/// nothing else.
void match_call(const Graph& graph, Node& node);

[[nodiscard]] bool has_code_for(DType dtype);

/// The dtype in which generated code holds values of `dtype`.
[[nodiscard]] DType register_type(DType dtype);

/// PyTorch refuses some numbers that do not fit and wraps others, so those are left to it.
[[nodiscard]] bool can_hold(DType dtype, double number);

/// Grows `shape` to take in `other`. False unless they are sure to broadcast.
[[nodiscard]] bool broadcast_into(Sizes& shape, const Sizes& other);

/// The tensor whose elements a call with one result computes: that result, or an update's target.
[[nodiscard]] const Value& computed_value(const Graph& graph, const Node& node);

// The rest are for nodes that have a match.

/// The points that the node visits: the shape of a reduction's operand, or else of what it writes.
[[nodiscard]] const Sizes& space_of(const Graph& graph, const Node& node);

/// The tensor that is one of the operands of the match, or null.
[[nodiscard]] const Value* matched_tensor(const Graph& graph, const Node& node,
                                          std::size_t operand);

/// Whether it reads no tensor, so that its readers can compute its elements for themselves.
[[nodiscard]] bool is_generated(const Node& node);

/// Whether its data can make it raise.
[[nodiscard]] bool can_fail(const Node& node);

/// Whether an operand is one of a matmul's two factors.
[[nodiscard]] inline bool is_factor(const Match& match, std::size_t operand) {
  return match.row->shape == OpDef::Shape::kMatmul && operand < 2;
}

/// Whether an operand is a divisor that may be 0.
[[nodiscard]] bool may_divide_by_zero(const Match& match, std::size_t operand);

}  // namespace opbridge
