#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "graph/ir/graph.h"

namespace opbridge {

struct MemoryPlan {
  /// Bytes from the arena's start, by ValueId. Empty for views, and for memory that is not the
  /// arena's: arguments, constants, outputs, what calls return, and values that have a home.
  std::vector<std::optional<std::size_t>> offsets;
  std::size_t arena_bytes = 0;
  /// The most of the arena that is live at one step.
  std::size_t peak_bytes = 0;
};

/// Packs the graph's intermediates into one arena, so a run allocates once.
///
///     a = exp(x);  b = mm(a, w);  c = softmax(b);  y = mm(c, v)
///     `a` is dead before `c` is written, so `c` may take its bytes.
///
/// Two values overlap only if no node needs both, or if a fused node overwrites, element by
/// element, an operand that dies there. A view extends the life of its base. The same graph always
/// gives the same plan.
///
/// Run it last: fusion changes which values exist.
[[nodiscard]] MemoryPlan plan_memory(const Graph& graph, const Extents& extents);

/// Whether the node's results are memory that its step returns, rather than writes.
[[nodiscard]] bool returns_results(const Node& node);

}  // namespace opbridge
