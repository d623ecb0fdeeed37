#pragma once

#include <vector>

#include "graph/ir/graph.h"

namespace opbridge {

/// By value: the node whose work a reader may repeat in place of a load, or null.
///
///     a = neg(x[:, 4:]);  b = cat([a, x[:, :4]], 1);  y = b * s
///     `cat` reads `a` at other points than its own, so the two cannot share a loop. It computes
///     each element of `a` where it needs one. `y` reads `b` in place, which `partition` handles.
///
/// A value is chosen if that saves storing it, and repeats little work. One that reads no tensor is
/// always chosen. One whose data can make it raise never is, since a reader may skip elements.
[[nodiscard]] std::vector<const Node*> choose_inlined(const Graph& graph);

/// Whether `reader` takes each element of the view's base at a point of its own.
[[nodiscard]] bool reads_in_place(const Graph& graph, const Node& reader, const Value& view);

}  // namespace opbridge
