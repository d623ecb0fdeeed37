// Recognises an activation, whether it is one op or a formula written out in any order.
#pragma once

#include <optional>
#include <vector>

#include "graph/ir/uses.h"
#include "graph/offload/native/activation.h"

namespace opbridge {

struct FoundActivation {
  cpu::Activation activation;
  /// Positions in the graph, in order. Only the last one's result is read by anything else.
  std::vector<std::size_t> nodes;
};

/// The longest activation that is the only use of `base`. Its result holds each element in the
/// place where `base` holds it.
[[nodiscard]] std::optional<FoundActivation> find_activation(const Graph& graph, const Uses& uses,
                                                             ValueId base);

/// The number that an operand of a node's match is throughout, if that is known.
[[nodiscard]] std::optional<double> scalar_operand(const Graph& graph, const Node& node,
                                                   std::size_t operand);

}  // namespace opbridge
