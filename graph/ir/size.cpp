#include "graph/ir/size.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "kernels/base/error.h"

namespace opbridge {

namespace {

using Op = Size::Op;

std::int64_t compute(Op op, std::int64_t left, std::int64_t right) {
  std::int64_t result = 0;
  bool overflows = false;
  switch (op) {
    case Op::kAdd:
      overflows = __builtin_add_overflow(left, right, &result);
      break;
    case Op::kSubtract:
      overflows = __builtin_sub_overflow(left, right, &result);
      break;
    case Op::kMultiply:
      overflows = __builtin_mul_overflow(left, right, &result);
      break;
    case Op::kFloorDivide:
      if (right == 0) refuse("a size is divided by an extent of 0.");
      if (right == -1) return compute(Op::kSubtract, 0, left);
      return left / right - (left % right != 0 && (left < 0) != (right < 0) ? 1 : 0);
    case Op::kScale: {
      const double real = std::floor(static_cast<double>(left) * std::bit_cast<double>(right));
      if (std::abs(real) < 0x1p63) return static_cast<std::int64_t>(real);
      overflows = true;
      break;
    }
    default:
      return op == Op::kMin ? std::min(left, right) : std::max(left, right);
  }
  if (overflows) refuse("a size does not fit in 64 bits.");
  return result;
}

const auto kText = [](const auto& factor) -> const std::string& { return factor->text; };

}  // namespace

Size::Size(Atom atom) : terms_{{1, {std::make_shared<const Atom>(std::move(atom))}}} {}

Size Size::extent(std::int64_t input, std::int64_t axis) {
  return Size(Atom{Op::kExtent, input, axis, concat("s", input, "_", axis)});
}

void Size::add(Term term) {
  const auto precedes = [](const Term& a, const Term& b) {
    return std::ranges::lexicographical_compare(a.factors, b.factors, {}, kText, kText);
  };
  auto at = std::ranges::lower_bound(terms_, term, precedes);
  if (at == terms_.end() || precedes(term, *at)) {
    at = terms_.insert(at, std::move(term));
  } else {
    at->coefficient = compute(Op::kAdd, at->coefficient, term.coefficient);
  }
  if (at->coefficient == 0) terms_.erase(at);
}

Size Size::times(const Size& other) const {
  Size result = compute(Op::kMultiply, constant_, other.constant_);
  for (const Term& term : other.terms_) {
    result.add({compute(Op::kMultiply, term.coefficient, constant_), term.factors});
  }
  for (const Term& mine : terms_) {
    result.add({compute(Op::kMultiply, mine.coefficient, other.constant_), mine.factors});
    for (const Term& theirs : other.terms_) {
      Term both{compute(Op::kMultiply, mine.coefficient, theirs.coefficient), {}};
      std::ranges::merge(mine.factors, theirs.factors, std::back_inserter(both.factors), {}, kText,
                         kText);
      result.add(std::move(both));
    }
  }
  return result;
}

Size Size::apply(Op op, const Size& left, const Size& right) {
  if (left.constant() && right.constant()) return compute(op, left.constant_, right.constant_);
  if (op == Op::kMultiply) return left.times(right);
  if (op == Op::kSubtract) return left + right * -1;
  if (op == Op::kAdd) {
    Size sum = left;
    sum.constant_ = compute(op, left.constant_, right.constant_);
    for (const Term& term : right.terms_) sum.add(term);
    return sum;
  }
  const char* name = op == Op::kMin ? "min(" : op == Op::kMax ? "max(" : "floordiv(";
  if (op == Op::kScale) {
    const double factor = std::bit_cast<double>(right.constant_);
    return Size(Atom{op, left, right, concat("floor(", left, ", ", std::hexfloat, factor, ")")});
  }
  return Size(Atom{op, left, right, concat(name, left, ", ", right, ")")});
}

Size Size::scaled(const Size& size, double factor) {
  return apply(Op::kScale, size, std::bit_cast<std::int64_t>(factor));
}

Size Size::without_multiples_of(const Size& step) const {
  if (step.constant_ != 0 || step.terms_.size() != 1) return *this;
  const Term& divisor = step.terms_.front();
  Size rest = *this;
  std::erase_if(rest.terms_, [&](const Term& term) {
    return divisor.coefficient > 0 && term.coefficient % divisor.coefficient == 0 &&
           std::ranges::includes(term.factors, divisor.factors, {}, kText, kText);
  });
  return rest;
}

Size Size::quotient_by(const Size& step) const {
  const auto degree = [](const Term& term) { return term.factors.size(); };
  const Term lead =
      step.constant() ? Term{step.constant_, {}} : std::ranges::max(step.terms_, {}, degree);
  if (lead.coefficient <= 0) return 0;
  Size quotient = step.constant() ? compute(Op::kFloorDivide, constant_, lead.coefficient) : 0;
  for (const Term& term : terms_) {
    if (term.coefficient % lead.coefficient != 0 ||
        !std::ranges::includes(term.factors, lead.factors, {}, kText, kText)) {
      continue;
    }
    Term part{term.coefficient / lead.coefficient, {}};
    std::ranges::set_difference(term.factors, lead.factors, std::back_inserter(part.factors), {},
                                kText, kText);
    if (part.factors.empty()) {
      quotient.constant_ = part.coefficient;
    } else {
      quotient.add(std::move(part));
    }
  }
  return quotient;
}

bool Size::is_nonnegative(std::span<const Size> positive) const {
  if (constant()) return constant_ >= 0;
  const auto is_natural = [](const Factor& atom) {
    const bool left = atom->left.is_nonnegative();
    const bool right = atom->right.is_nonnegative();
    return atom->op == Op::kMax ? left || right : left && right;
  };
  const auto has_natural_terms = [&](const Size& size) {
    return size.constant_ >= 0 && std::ranges::all_of(size.terms_, [&](const Term& term) {
             return term.coefficient > 0 && std::ranges::all_of(term.factors, is_natural);
           });
  };
  return has_natural_terms(*this) || std::ranges::any_of(positive, [&](const Size& known) {
           return !known.constant() && has_natural_terms(*this - (known - 1));
         });
}

bool Size::has_min_or_max() const {
  return std::ranges::any_of(terms_, [](const Term& term) {
    return std::ranges::any_of(term.factors, [](const Factor& atom) {
      return atom->op == Op::kMin || atom->op == Op::kMax || atom->left.has_min_or_max();
    });
  });
}

std::size_t Size::hash() const {
  auto sum = static_cast<std::size_t>(constant_);
  for (const Term& term : terms_) {
    sum = sum * 31 + static_cast<std::size_t>(term.coefficient);
    for (const Factor& atom : term.factors) sum = sum * 31 + std::hash<std::string>()(atom->text);
  }
  return sum;
}

bool operator==(const Size& a, const Size& b) {
  return a.constant_ == b.constant_ &&
         std::ranges::equal(a.terms_, b.terms_, [](const Size::Term& x, const Size::Term& y) {
           return x.coefficient == y.coefficient &&
                  std::ranges::equal(x.factors, y.factors, {}, kText, kText);
         });
}

std::ostream& operator<<(std::ostream& out, const Size& size) {
  const char* lead = "";
  for (const Size::Term& term : size.terms_) {
    out << std::exchange(lead, " + ");
    if (term.coefficient != 1) out << term.coefficient << "*";
    const char* times = "";
    for (const Size::Factor& factor : term.factors)
      out << std::exchange(times, "*") << factor->text;
  }
  if (size.constant_ != 0 || size.terms_.empty()) out << lead << size.constant_;
  return out;
}

std::int64_t Size::evaluate(const Extents& extents) const {
  struct Arithmetic {
    const Extents& extents;

    [[nodiscard]] std::int64_t extent(std::int64_t input, std::int64_t axis) const {
      return extents.at(input).at(axis);
    }
    static std::int64_t apply(Op op, std::int64_t a, std::int64_t b) { return compute(op, a, b); }
  };
  return fold<std::int64_t>(Arithmetic{extents});
}

double Size::typical() const {
  auto sum = static_cast<double>(constant_);
  for (const Term& term : terms_) {
    auto value = static_cast<double>(term.coefficient);
    for (const Factor& atom : term.factors) {
      const double left = atom->left.typical();
      const double right = atom->right.typical();
      // Axes differ, so that the difference of two extents is not 0.
      value *= atom->op == Op::kExtent  ? 1024 - 16 * right
               : atom->op == Op::kMin   ? std::min(left, right)
               : atom->op == Op::kMax   ? std::max(left, right)
               : atom->op == Op::kScale ? left * std::bit_cast<double>(atom->right.constant_)
                                        : left / std::max(std::abs(right), 1.0);
    }
    sum += value;
  }
  return sum;
}

Size product(std::span<const Size> sizes) {
  Size result = 1;
  for (const Size& size : sizes) result = result * size;
  return result;
}

std::vector<std::int64_t> evaluate(std::span<const Size> sizes, const Extents& extents) {
  std::vector<std::int64_t> values;
  values.reserve(sizes.size());
  for (const Size& size : sizes) values.push_back(size.evaluate(extents));
  return values;
}

}  // namespace opbridge
