// A formula for one element: a tree of primitives over numbered operands.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

namespace opbridge {

/// Comparisons give a condition. That is for kSelect, for the bitwise primitives among conditions,
/// or for the result of a whole formula. All else is computed in the one type of the operands.
enum class Primitive : std::uint8_t {
  kOperand,
  kConstant,
  kSelect,
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kNegate,
  kEqual,
  kNotEqual,
  kLess,
  kLessOrEqual,
  kAnd,
  kOr,
  kXor,
  kInvert,
  kAbs,
  /// Both keep NaN.
  kMaximum,
  kMinimum,
  /// As C's `/` on integers, and as its `fmod` and `%`. A divisor of 0 does not trap.
  kQuotient,
  kFmod,
  kFloor,
  kCeil,
  kTrunc,
  kRound,
  kSqrt,
  kPow,
  kExp,
  kExpm1,
  kLog,
  kLog2,
  kLog10,
  kLog1p,
  kTanh,
  kSigmoid,
  kErf,
  kSin,
  kCos,
  kAtan2,
};

struct PrimitiveInfo {
  /// A C++ operator, or the name of a function that each target has.
  std::string_view spelling;
  /// About how many simple vector instructions it takes.
  int cost = 1;
};

[[nodiscard]] PrimitiveInfo info_of(Primitive primitive);

/// Immutable. Copies share their parts, and a part that is shared is computed once.
class Expr {
 public:
  Expr(double constant);
  Expr(Primitive primitive, std::vector<Expr> inputs);
  static Expr operand(std::size_t position);

  [[nodiscard]] Primitive primitive() const { return part_->primitive; }
  [[nodiscard]] std::span<const Expr> inputs() const { return part_->inputs; }
  /// Of a constant, and of an operand.
  [[nodiscard]] double number() const { return part_->number; }
  [[nodiscard]] std::size_t position() const { return part_->position; }
  [[nodiscard]] bool is_operand(std::size_t at) const {
    return primitive() == Primitive::kOperand && position() == at;
  }
  [[nodiscard]] int cost() const { return part_->cost; }
  /// The same for an expression and its copies.
  [[nodiscard]] const void* identity() const { return part_.get(); }

  friend Expr operator+(const Expr& a, const Expr& b) { return {Primitive::kAdd, {a, b}}; }
  friend Expr operator-(const Expr& a, const Expr& b) { return {Primitive::kSubtract, {a, b}}; }
  friend Expr operator*(const Expr& a, const Expr& b) { return {Primitive::kMultiply, {a, b}}; }
  friend Expr operator/(const Expr& a, const Expr& b) { return {Primitive::kDivide, {a, b}}; }
  friend Expr operator<(const Expr& a, const Expr& b) { return {Primitive::kLess, {a, b}}; }
  friend Expr operator<=(const Expr& a, const Expr& b) { return {Primitive::kLessOrEqual, {a, b}}; }
  friend Expr operator>(const Expr& a, const Expr& b) { return b < a; }
  friend Expr operator>=(const Expr& a, const Expr& b) { return b <= a; }
  friend Expr operator&(const Expr& a, const Expr& b) { return {Primitive::kAnd, {a, b}}; }
  friend Expr operator|(const Expr& a, const Expr& b) { return {Primitive::kOr, {a, b}}; }
  friend Expr operator^(const Expr& a, const Expr& b) { return {Primitive::kXor, {a, b}}; }
  Expr operator-() const { return {Primitive::kNegate, {*this}}; }
  Expr operator~() const { return {Primitive::kInvert, {*this}}; }

 private:
  struct Part {
    Primitive primitive = Primitive::kConstant;
    std::vector<Expr> inputs;
    double number = 0;
    std::size_t position = 0;
    int cost = 0;
  };

  explicit Expr(std::shared_ptr<const Part> part) : part_(std::move(part)) {}

  std::shared_ptr<const Part> part_;
};

/// What rows are written with.
namespace formulas {

inline Expr equal(const Expr& a, const Expr& b) { return {Primitive::kEqual, {a, b}}; }
inline Expr unequal(const Expr& a, const Expr& b) { return {Primitive::kNotEqual, {a, b}}; }
inline Expr maximum(const Expr& a, const Expr& b) { return {Primitive::kMaximum, {a, b}}; }
inline Expr minimum(const Expr& a, const Expr& b) { return {Primitive::kMinimum, {a, b}}; }
inline Expr call(Primitive function, const Expr& x) { return {function, {x}}; }
inline Expr call(Primitive function, const Expr& a, const Expr& b) { return {function, {a, b}}; }

inline Expr choose(const Expr& condition, const Expr& yes, const Expr& no) {
  return {Primitive::kSelect, {condition, yes, no}};
}

inline Expr clamp(const Expr& x, const Expr& low, const Expr& high) {
  return minimum(maximum(x, low), high);
}

// The activations that a backend can apply. The op table and the matcher of composites share them.
[[nodiscard]] Expr relu(const Expr& x);
[[nodiscard]] Expr silu(const Expr& x);
[[nodiscard]] Expr hardsigmoid(const Expr& x);
[[nodiscard]] Expr hardswish(const Expr& x);
[[nodiscard]] Expr gelu(const Expr& x);
[[nodiscard]] Expr gelu_tanh(const Expr& x);

}  // namespace formulas
}  // namespace opbridge
