// An integer that may depend on the extents of a graph's inputs.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <ostream>
#include <span>
#include <string>
#include <vector>

#include "graph/ir/size_expression.h"

namespace opbridge {

/// The shape of each input in one run.
using Extents = std::vector<std::vector<std::int64_t>>;

/// A polynomial in a canonical form, so that `a * (b + 1)` equals `a * b + a`. Sizes that compare
/// equal are equal in every run. The converse does not hold, so inequality proves nothing.
class Size {
 public:
  using Op = SizeExpression::Op;

  Size(std::int64_t constant = 0) : constant_(constant) {}
  static Size extent(std::int64_t input, std::int64_t axis);
  /// Throws Error on overflow.
  static Size apply(Op op, const Size& left, const Size& right);
  /// `math.floor(size * factor)`, as Python computes it.
  static Size scaled(const Size& size, double factor);

  friend Size operator+(const Size& a, const Size& b) { return apply(Op::kAdd, a, b); }
  friend Size operator*(const Size& a, const Size& b) { return apply(Op::kMultiply, a, b); }
  friend bool operator==(const Size& a, const Size& b);
  friend std::ostream& operator<<(std::ostream& out, const Size& size);

  [[nodiscard]] std::optional<std::int64_t> constant() const {
    return terms_.empty() ? std::optional(constant_) : std::nullopt;
  }

  /// Without the terms that `step` divides. Unchanged unless `step` is a product of unknowns.
  [[nodiscard]] Size without_multiples_of(const Size& step) const;

  /// Throws Error on overflow, or on a division by zero.
  [[nodiscard]] std::int64_t evaluate(const Extents& extents) const;
  /// Its value if each unknown extent is about a thousand. For choices that affect only speed.
  [[nodiscard]] double typical() const;
  [[nodiscard]] SizeExpression expression() const;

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
  void append_to(std::vector<SizeExpression::Term>& out) const;

  std::int64_t constant_ = 0;
  /// Sorted by their factors.
  std::vector<Term> terms_;
};

using Sizes = std::vector<Size>;

[[nodiscard]] Size product(std::span<const Size> sizes);
[[nodiscard]] std::vector<std::int64_t> evaluate(std::span<const Size> sizes,
                                                 const Extents& extents);

}  // namespace opbridge
