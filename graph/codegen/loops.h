// What every target works out about a fused node before it writes any code.
#pragma once

#include <cstdint>
#include <vector>

#include "graph/ir/graph.h"

namespace opbridge {

/// The same work, with the axes in the order of memory and neighbours merged wherever every index
/// allows. So a node that is all elementwise has one axis. There is always at least one.
[[nodiscard]] Fused arrange_loops(Fused fused);

/// A bit for each axis of a domain.
using AxisSet = std::uint64_t;

/// A kernel makes `count` sweeps over each row, since what follows a reduction must wait for it.
/// Elements are stored in the last sweep.
struct Sweeps {
  enum class Variation : std::uint8_t { kNone, kByRow, kByElement };

  explicit Sweeps(const Fused& fused);

  /// The terms that a sweep reduces, and the stores that are made for each element or for each row.
  [[nodiscard]] std::vector<TermId> reductions(const Fused& fused, int sweep) const;
  [[nodiscard]] std::vector<const Fused::Store*> stores(const Fused& fused, bool of_elements) const;

  /// The axes along which the terms in an index may change, and those along which it may.
  [[nodiscard]] AxisSet axes_of_terms(const Index& index) const;
  [[nodiscard]] AxisSet axes_of(const Index& index) const;
  /// Whether it changes by a fixed stride along the last axis.
  [[nodiscard]] bool is_strided(const Index& index) const {
    return (axes_of_terms(index) & last_axis) == 0;
  }

  AxisSet reduced_axes = 0;
  AxisSet last_axis = 0;
  /// These three are by term. A term's level is the number of sweeps that must come before it.
  std::vector<AxisSet> axes;
  std::vector<Variation> variations;
  std::vector<int> levels;
  /// By store: whether it is made for each element, rather than once a row.
  std::vector<bool> stores_elements;
  /// At least 1.
  int count = 1;
};

/// Whether a test can change its answer along the last axis only at multiples of `width`.
[[nodiscard]] bool changes_only_at(std::int64_t width, const Fused::Term& test,
                                   const Sweeps& sweeps);

/// Of a fused node's operands, and then its results.
[[nodiscard]] std::vector<DType> tensor_dtypes(const Graph& graph, const Node& node);

}  // namespace opbridge
