#include "graph/ir/expr.h"

#include <numbers>
#include <utility>

namespace opbridge {

PrimitiveInfo info_of(Primitive primitive) {
  using enum Primitive;
  // clang-format off
  switch (primitive) {
    case kOperand: case kConstant: return {"", 0};
    case kSelect: return {"?"};
    case kAdd: return {"+"};
    case kSubtract: case kNegate: return {"-"};
    case kMultiply: return {"*"};
    case kDivide: return {"/", 5};
    case kEqual: return {"=="};
    case kNotEqual: return {"!="};
    case kLess: return {"<"};
    case kLessOrEqual: return {"<="};
    case kAnd: return {"&"};
    case kOr: return {"|"};
    case kXor: return {"^"};
    case kInvert: return {"~"};
    case kAbs: return {"abs"};
    case kMaximum: return {"maximum"};
    case kMinimum: return {"minimum"};
    case kQuotient: return {"quotient", 30};
    case kFmod: return {"fmod", 30};
    case kFloor: return {"floor"};
    case kCeil: return {"ceil"};
    case kTrunc: return {"trunc"};
    case kRound: return {"round"};
    case kSqrt: return {"sqrt", 8};
    case kPow: return {"pow", 120};
    case kExp: return {"exp", 14};
    case kExpm1: return {"expm1", 18};
    case kLog: return {"log", 24};
    case kLog2: return {"log2", 24};
    case kLog10: return {"log10", 24};
    case kLog1p: return {"log1p", 32};
    case kTanh: return {"tanh", 24};
    case kSigmoid: return {"sigmoid", 22};
    case kErf: return {"erf", 32};
    case kSin: return {"sin", 40};
    case kCos: return {"cos", 40};
    case kAtan2: return {"atan2", 70};
  }
  // clang-format on
  return {};
}

Expr::Expr(double constant) : Expr(std::make_shared<const Part>(Part{.number = constant})) {}

Expr::Expr(Primitive primitive, std::vector<Expr> inputs) {
  int cost = info_of(primitive).cost;
  for (const Expr& input : inputs) cost += input.cost();
  part_ = std::make_shared<const Part>(Part{primitive, std::move(inputs), 0, 0, cost});
}

Expr Expr::operand(std::size_t position) {
  return Expr(std::make_shared<const Part>(Part{Primitive::kOperand, {}, 0, position}));
}

namespace formulas {

Expr relu(const Expr& x) { return maximum(x, 0); }
Expr silu(const Expr& x) { return x * call(Primitive::kSigmoid, x); }
Expr hardsigmoid(const Expr& x) { return clamp(x + 3, 0, 6) / 6; }
Expr hardswish(const Expr& x) { return x * clamp(x + 3, 0, 6) / 6; }

Expr gelu(const Expr& x) {
  return x * 0.5 * (1 + call(Primitive::kErf, x * (std::numbers::sqrt2 / 2)));
}

// (1 + tanh(u)) / 2 is the sigmoid of 2u.
Expr gelu_tanh(const Expr& x) {
  constexpr double kTwiceRootTwoOverPi = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  return x * call(Primitive::kSigmoid, kTwiceRootTwoOverPi * (x + 0.044715 * x * x * x));
}

}  // namespace formulas
}  // namespace opbridge
