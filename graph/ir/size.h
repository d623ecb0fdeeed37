// An integer that may depend on the extents of a graph's inputs.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <ostream>
#include <span>
#include <string>
#include <vector>

namespace opbridge {

/// The shape of each input in one run.
using Extents = std::vector<std::vector<std::int64_t>>;

/// A polynomial in a canonical form, so that `a * (b + 1)` equals `a * b + a`. Sizes that compare
/// equal are equal in every run. The converse does not hold, so inequality proves nothing.
class Size {
 public:
  enum class Op : std::uint8_t {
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

  Size(std::int64_t constant = 0) : constant_(constant) {}
  static Size extent(std::int64_t input, std::int64_t axis);
  /// Throws Error on overflow.
  static Size apply(Op op, const Size& left, const Size& right);
  /// `math.floor(size * factor)`, as Python computes it.
  static Size scaled(const Size& size, double factor);

  friend Size operator+(const Size& a, const Size& b) { return apply(Op::kAdd, a, b); }
  friend Size operator-(const Size& a, const Size& b) { return apply(Op::kSubtract, a, b); }
  friend Size operator*(const Size& a, const Size& b) { return apply(Op::kMultiply, a, b); }
  friend bool operator==(const Size& a, const Size& b);
  friend std::ostream& operator<<(std::ostream& out, const Size& size);

  [[nodiscard]] std::optional<std::int64_t> constant() const {
    return terms_.empty() ? std::optional(constant_) : std::nullopt;
  }

  /// Without the terms that `step` divides. Unchanged unless `step` is a product of unknowns.
  [[nodiscard]] Size without_multiples_of(const Size& step) const;

  /// Some quotient by `step`, which leaves few terms over. For constants it is rounded down.
  [[nodiscard]] Size quotient_by(const Size& step) const;

  /// Whether it is 0 or more in every run where each of `positive` is 1 or more. False proves
  /// nothing.
  [[nodiscard]] bool is_nonnegative(std::span<const Size> positive = {}) const;
  [[nodiscard]] bool has_min_or_max() const;
  [[nodiscard]] std::size_t hash() const;

  /// Throws Error on overflow, or on a division by zero.
  [[nodiscard]] std::int64_t evaluate(const Extents& extents) const;
  /// Its value if each unknown extent is about a thousand. For choices that affect only speed.
  [[nodiscard]] double typical() const;

  /// Evaluates it in other numbers. `arithmetic` has `extent(input, axis)` and `apply(Op, a, b)`.
  template <class Number, class Arithmetic>
  [[nodiscard]] Number fold(const Arithmetic& arithmetic) const;

 private:
  struct Atom;
  using Factor = std::shared_ptr<const Atom>;

  struct Term {
    std::int64_t coefficient;
    /// Sorted, and never empty.
    std::vector<Factor> factors;
  };

  explicit Size(Atom atom);
  void add(Term term);
  [[nodiscard]] Size times(const Size& other) const;

  std::int64_t constant_ = 0;
  /// Sorted by their factors.
  std::vector<Term> terms_;
};

/// An input's extent, or an operation that a polynomial cannot express.
struct Size::Atom {
  Op op;
  /// For an extent: the input and the axis.
  Size left;
  Size right;
  /// Identifies it, and orders it among others.
  std::string text;
};

template <class Number, class Arithmetic>
Number Size::fold(const Arithmetic& arithmetic) const {
  Number sum(constant_);
  for (const Term& term : terms_) {
    Number value(term.coefficient);
    for (const Factor& atom : term.factors) {
      value = arithmetic.apply(Op::kMultiply, value,
                               atom->op == Op::kExtent
                                   ? arithmetic.extent(atom->left.constant_, atom->right.constant_)
                                   : arithmetic.apply(atom->op, atom->left.fold<Number>(arithmetic),
                                                      atom->right.fold<Number>(arithmetic)));
    }
    sum = arithmetic.apply(Op::kAdd, sum, value);
  }
  return sum;
}

using Sizes = std::vector<Size>;

[[nodiscard]] inline Size least(const Size& a, const Size& b) {
  return Size::apply(Size::Op::kMin, a, b);
}
[[nodiscard]] inline Size greatest(const Size& a, const Size& b) {
  return Size::apply(Size::Op::kMax, a, b);
}
/// How many pieces of `step` cover `size`.
[[nodiscard]] inline Size pieces_of(const Size& size, const Size& step) {
  return step == 1 ? size : Size::apply(Size::Op::kFloorDivide, size + step - 1, step);
}

[[nodiscard]] Size product(std::span<const Size> sizes);
[[nodiscard]] std::vector<std::int64_t> evaluate(std::span<const Size> sizes,
                                                 const Extents& extents);

}  // namespace opbridge
