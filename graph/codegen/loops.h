// What every code generator works out about a fused node before it writes any code.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "graph/ir/fused.h"

namespace opbridge {

/// The same work, with the axes in the order of memory and neighbours merged wherever every tensor
/// allows. So a node that is all elementwise has one axis. There is always at least one.
[[nodiscard]] Fused arrange_loops(Fused fused);

/// A row is all the points that differ only along reduced axes. A kernel makes `count` sweeps over
/// each, since what follows a reduction must wait for it. Elements are stored in the last sweep.
struct Sweeps {
  enum class Variation : std::uint8_t { kNone, kByRow, kByElement };

  explicit Sweeps(const Fused& fused);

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

/// What a kReduce term starts from, as a literal.
[[nodiscard]] std::string identity_of(const Fused::Term& term);

}  // namespace opbridge
