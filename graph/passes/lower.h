#pragma once

#include "graph/ir/graph.h"

namespace opbridge {

/// Replaces each call that has a match by a Fused node with one result. With `inlines`, a node
/// takes in the work that choose_inlined picks, and what nothing loads any more is removed.
///
/// A node's domain is the space of its call, axes of one element included. Its operands are the
/// values that own the memory, and the offsets of views become part of its indices.
[[nodiscard]] Graph lower(Graph graph, bool inlines);

/// The same for one node, which must have a match.
[[nodiscard]] Node lower_alone(const Graph& graph, const Node& node);

}  // namespace opbridge
