// An output's extent as a function of the inputs' extents, which may be symbolic.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

namespace opbridge {

/// Its terms in postfix order: 2 * x.shape[1] + 1 is {2, extent(0, 1), multiply, 1, add}.
struct SizeExpression {
  enum class Op : std::uint8_t {
    kConstant,
    kExtent,
    kAdd,
    kSubtract,
    kMultiply,
    kFloorDivide,
    kMin,
    kMax,
    /// Multiplies in float64 and rounds down. The right operand is a constant with the factor's
    /// bits.
    kScale,
  };

  struct Term {
    Op op = Op::kConstant;
    /// The constant, or the input's position.
    std::int64_t value = 0;
    std::int64_t axis = 0;
  };

  std::vector<Term> terms;

  /// `arithmetic` has `Size extent(input, axis)` and `Size apply(Op, Size, Size)`.
  template <class Size, class Arithmetic>
  [[nodiscard]] Size evaluate(const Arithmetic& arithmetic) const {
    std::vector<Size> stack;
    for (const Term& term : terms) {
      if (term.op == Op::kConstant) {
        stack.emplace_back(term.value);
      } else if (term.op == Op::kExtent) {
        stack.push_back(arithmetic.extent(term.value, term.axis));
      } else {
        Size result = arithmetic.apply(term.op, stack.at(stack.size() - 2), stack.back());
        stack.pop_back();
        stack.back() = std::move(result);
      }
    }
    return stack.at(0);
  }
};

}  // namespace opbridge
