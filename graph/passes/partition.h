#pragma once

#include <cstddef>
#include <vector>

#include "graph/ir/graph.h"
#include "graph/passes/fusion_policy.h"

namespace opbridge {

/// Nodes that become one kernel, or a single node that is not Fused.
struct Group {
  struct Member {
    std::size_t node = 0;
    /// For each axis of the node's own domain, the group's. -1 for one whose extent is 1.
    std::vector<int> axes;

    /// Strides by the axes of the node's domain, as strides by those of a group's.
    [[nodiscard]] Sizes place(const Sizes& strides, std::size_t domain_rank) const;
  };

  /// No extent is 1.
  Sizes domain;
  std::vector<bool> reduced;
  /// In the order of execution. Each covers the whole domain, or exactly its kept axes.
  std::vector<Member> members;
};

/// Groups the nodes of a lowered graph, and returns the groups in an order in which they can run.
///
///     m = amax(x, -1);  e = exp(x - m);  s = sum(e, -1);  y = e / s;  z = mm(y, w)
///     The first five are one group, whose last axis is reduced. `z` is another.
///
/// A node joins the first group that reads it, if that reads each element at one point of its
/// domain or one row; transposes and axes of one element are no obstacle. Later readers get a
/// stored copy. Groups that read the same tensor over the same domain merge. Nothing is computed
/// twice.
///
/// Without `merge`, each group has one node.
[[nodiscard]] std::vector<Group> partition(const Graph& graph, const FusionPolicy& policy,
                                           bool merge);

}  // namespace opbridge
