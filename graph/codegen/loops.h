// What every code generator works out about a fused node before it writes any code.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "graph/ir/graph.h"

namespace opbridge {

/// The same work, with the axes in the order of memory and neighbours merged wherever every tensor
/// allows. So a node that is all elementwise has one axis. There is always at least one.
[[nodiscard]] Fused arrange_loops(Fused fused);

/// A row is all the points that differ only along reduced axes. A kernel makes `count` sweeps over
/// each, since what follows a reduction must wait for it. Elements are stored in the last sweep.
struct Sweeps {
  enum class Variation : std::uint8_t { kNone, kByRow, kByElement };

  explicit Sweeps(const Fused& fused);

  /// The terms that a sweep gathers, and the stores that are made for each element or for each row.
  [[nodiscard]] std::vector<std::size_t> reductions(const Fused& fused, int sweep) const;
  [[nodiscard]] std::vector<const Fused::Store*> stores(const Fused& fused, bool of_elements) const;

  /// Both by term. A term's level is the number of sweeps that must come before it.
  std::vector<Variation> variations;
  std::vector<int> levels;
  /// By store: whether it is made for each element, rather than once a row.
  std::vector<bool> stores_elements;
  /// At least 1.
  int count = 1;
};

/// About how many simple vector instructions a term takes.
[[nodiscard]] std::int64_t cost_of(const Fused::Term& term);

/// The row's formula, with `inputs` for its parameters and `constant` in place of `K`.
[[nodiscard]] std::string formula_text(const OpDef& row, std::span<const std::string> inputs,
                                       std::string_view constant);

/// C++ literals that are exact. The first is a double and the second a long.
[[nodiscard]] std::string literal(double value);
[[nodiscard]] std::string literal(std::int64_t value);

/// A literal, or else `n` and the size's position in `arguments`, to which it is added if it is
/// new.
[[nodiscard]] std::string size_text(const Size& size, Sizes& arguments);

/// In terms of the pointers `p0`, `p1` and so on, and the indices `i0`, `i1` and so on.
[[nodiscard]] std::string address_text(const Fused::Access& access, Sizes& arguments);

/// Of a fused node's operands, and then its results.
[[nodiscard]] std::vector<DType> tensor_dtypes(const Graph& graph, const Node& node);

/// What a kReduce term starts from, as a literal.
[[nodiscard]] std::string identity_of(const Fused::Term& term);

}  // namespace opbridge
