#include "graph/ir/op_table.h"

#include <cmath>
#include <map>
#include <string>

#include "graph/ir/call.h"
#include "graph/ir/movement.h"

namespace opbridge {
namespace table {
namespace {

using namespace formulas;
using enum Primitive;
using enum Typing;
using Condition = OpDef::Condition;
using Operand = OpDef::Operand;

constexpr int kNumbers = kIntegers | kFloats;
constexpr int kBits = kBools | kIntegers;

// A row's operands, in order.
const Expr x = Expr::operand(0);
const Expr y = Expr::operand(1);
const Expr z = Expr::operand(2);

Operand unpromoted(Operand operand) { return operand.promotes = false, operand; }
Operand unrounded(Operand operand) { return operand.rounding = Operand::Rounding::kNever, operand; }
Operand rounded(Operand operand) { return operand.rounding = Operand::Rounding::kAlways, operand; }
Operand divisor(Operand operand) { return operand.is_divisor = true, operand; }

Condition is(std::string_view name, double number) {
  return {name, [number](const Attribute& given) { return given.number() == number; }};
}

Condition is(std::string_view name, std::string_view text) {
  return {name, [text](const Attribute& given) {
            return given.as<std::string>() != nullptr && *given.as<std::string>() == text;
          }};
}

Condition is_none(std::string_view name) {
  return {name, [](const Attribute& given) { return given.as<std::monostate>() != nullptr; }};
}

Condition is_natural(std::string_view name) {
  return {name, [](const Attribute& given) { return given.number() >= 0; }};
}

OpDef math(std::string_view aten, const Expr& formula) {
  return {aten, {"self"}, formula, kFloating, kFloats};
}

OpDef binary(std::string_view aten, const Expr& formula, Typing typing = kPromote,
             int kinds = kAnyKind) {
  return {aten, {"self", "other"}, formula, typing, kinds};
}

OpDef power(double exponent, const Expr& formula, int kinds) {
  return {"pow.Tensor_Scalar", {"self"}, formula, kResult, kinds, {is("exponent", exponent)}};
}

OpDef division(std::string_view aten, const Expr& formula, int kinds,
               std::vector<Condition> when = {}) {
  const Operand other = kinds == kIntegers ? divisor("other") : rounded("other");
  return {aten, {"self", other}, formula, kPromote, kinds, std::move(when)};
}

OpDef reduction(std::string_view aten, Reduction kind, Typing typing, int kinds,
                const Expr& formula = x) {
  return {aten, {"self"}, formula, typing, kinds, {}, OpDef::Shape::kReduction, kind};
}

OpDef matmul(std::string_view aten, std::vector<Operand> operands, const Expr& formula,
             std::vector<Condition> when = {}) {
  return {aten,
          std::move(operands),
          formula,
          kPromote,
          kFloats,
          std::move(when),
          OpDef::Shape::kMatmul};
}

// C's division rounds towards zero, and Python's rounds down.
const Expr kLeftOver = call(kFmod, x, y);
const Expr kRoundedUp = unequal(kLeftOver, 0) & ((kLeftOver < 0) ^ (y < 0));
const Expr kRemainder = choose(kRoundedUp, kLeftOver + y, kLeftOver);

/// As Python's `//` on floats: it agrees with the remainder, where `floor(x / y)` may not.
Expr float_floor_division() {
  const Expr multiple = (x - kLeftOver) / y - choose(kRoundedUp, 1, 0);
  const Expr low = call(kFloor, multiple);
  const Expr whole = choose(multiple - low > 0.5, low + 1, low);
  const Expr plain = x / y;
  return choose(equal(y, 0), plain, choose(equal(multiple, 0), plain * 0, whole));
}

std::vector<OpDef> formula_rows() {
  constexpr std::string_view kAdds = "add.Tensor add.Scalar";
  constexpr std::string_view kSubtracts = "sub.Tensor sub.Scalar";
  constexpr std::string_view kDivides = "div.Tensor_mode div.Scalar_mode";
  constexpr std::string_view kFloorDivides = "floor_divide floor_divide.Scalar";
  constexpr std::string_view kRemainders =
      "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor";
  constexpr std::string_view kClamps = "clamp clamp.Tensor";
  const Operand alpha = unpromoted("alpha");
  const Expr floor_of_integers = call(kQuotient, x, y) - choose(kRoundedUp, 1, 0);
  const Expr floor_of_floats = float_floor_division();
  return {
      // Copies, casts and fills.
      {"clone _to_copy lift_fresh_copy", {"self"}, x, kResult},
      {"copy copy_", {"src"}, x, kResult},
      {"full full_like new_full", {"fill_value"}, x, kResult},
      {"fill.Scalar fill.Tensor", {"value"}, x, kResult},
      {"scalar_tensor", {"s"}, x, kResult},
      {"zeros zeros_like new_zeros zero", {}, 0, kResult},
      {"ones ones_like new_ones", {}, 1, kResult},

      // Arithmetic.
      {kAdds, {"self", "other"}, x + y, kPromote, kAnyKind, {is("alpha", 1)}},
      {kAdds, {"self", "other", alpha}, x + z * y, kPromote, kNumbers},
      {kSubtracts, {"self", "other"}, x - y, kPromote, kNumbers, {is("alpha", 1)}},
      {kSubtracts, {"self", "other", alpha}, x - z * y, kPromote, kNumbers},
      {"rsub.Tensor rsub.Scalar", {"self", "other", alpha}, y - z * x, kPromote, kNumbers},
      {"mul.Tensor mul.Scalar", {"self", unrounded("other")}, x * y},
      {"div.Tensor div.Scalar", {"self", unrounded("other")}, x / y, kFloating, kFloats},
      {"neg", {"self"}, -x, kPromote, kNumbers},
      {"abs", {"self"}, call(kAbs, x), kPromote, kNumbers},
      {"sign sgn", {"self"}, choose(x > 0, 1, choose(x < 0, -1, 0))},
      {"floor", {"self"}, call(kFloor, x), kPromote, kFloats},
      {"ceil", {"self"}, call(kCeil, x), kPromote, kFloats},
      {"trunc", {"self"}, call(kTrunc, x), kPromote, kFloats},
      {"round", {"self"}, call(kRound, x), kPromote, kFloats},

      // Rounded division. In 16 bits, PyTorch rounds at points that differ from case to case.
      {kDivides,
       {"self", unrounded("other")},
       x / y,
       kFloating,
       kFloats,
       {is_none("rounding_mode")}},
      division(kDivides, call(kQuotient, x, y), kIntegers, {is("rounding_mode", "trunc")}),
      division(kDivides, call(kTrunc, x / y), kWideFloats, {is("rounding_mode", "trunc")}),
      division(kDivides, floor_of_integers, kIntegers, {is("rounding_mode", "floor")}),
      division(kDivides, floor_of_floats, kWideFloats, {is("rounding_mode", "floor")}),
      division(kFloorDivides, floor_of_integers, kIntegers),
      division(kFloorDivides, floor_of_floats, kWideFloats),
      division("fmod.Tensor fmod.Scalar", kLeftOver, kIntegers),
      division("fmod.Tensor fmod.Scalar", kLeftOver, kFloats),
      division(kRemainders, kRemainder, kIntegers),
      division(kRemainders, kRemainder, kFloats),

      // Powers.
      power(1, x, kNumbers),
      power(2, x * x, kNumbers),
      power(3, x * x * x, kNumbers),
      power(0.5, call(kSqrt, x), kFloats),
      power(-0.5, 1 / call(kSqrt, x), kFloats),
      power(-1, 1 / x, kFloats),
      power(-2, 1 / (x * x), kFloats),
      {"pow.Tensor_Scalar",
       {"self", "exponent"},
       call(kPow, x, y),
       kResult,
       kIntegers,
       {is_natural("exponent")}},
      {"pow.Tensor_Scalar", {"self", rounded("exponent")}, call(kPow, x, y), kResult, kFloats},
      {"pow.Tensor_Tensor pow.Scalar",
       {rounded("self"), "exponent"},
       call(kPow, x, y),
       kPromote,
       kNumbers},

      // Choices.
      binary("maximum", maximum(x, y)),
      binary("minimum", minimum(x, y)),
      {kClamps, {"self", "min"}, maximum(x, y), kPromote, kNumbers, {is_none("max")}},
      {kClamps, {"self", "max"}, minimum(x, y), kPromote, kNumbers, {is_none("min")}},
      {kClamps, {"self", "min", "max"}, clamp(x, y, z), kPromote, kNumbers},
      {"clamp_min clamp_min.Tensor", {"self", "min"}, maximum(x, y), kPromote, kNumbers},
      {"clamp_max clamp_max.Tensor", {"self", "max"}, minimum(x, y), kPromote, kNumbers},
      {"where.self", {unpromoted("condition"), "self", "other"}, choose(unequal(x, 0), y, z)},
      {"masked_fill.Scalar", {"self", "mask", "value"}, choose(unequal(y, 0), z, x), kResult},

      // Functions.
      math("reciprocal", 1 / x),
      math("sqrt", call(kSqrt, x)),
      math("rsqrt", 1 / call(kSqrt, x)),
      math("exp", call(kExp, x)),
      math("expm1", call(kExpm1, x)),
      math("log", call(kLog, x)),
      math("log2", call(kLog2, x)),
      math("log10", call(kLog10, x)),
      math("log1p", call(kLog1p, x)),
      math("tanh", call(kTanh, x)),
      math("sigmoid", call(kSigmoid, x)),
      math("erf", call(kErf, x)),
      math("sin", call(kSin, x)),
      math("cos", call(kCos, x)),
      binary("atan2", call(kAtan2, x, y), kFloating, kFloats),

      // Activations. All keep NaN.
      {"relu", {"self"}, relu(x), kPromote, kNumbers},
      {"leaky_relu",
       {"self", unrounded(unpromoted("negative_slope"))},
       choose(x > 0, x, x * y),
       kPromote,
       kFloats},
      {"hardtanh",
       {"self", unpromoted("min_val"), unpromoted("max_val")},
       clamp(x, y, z),
       kPromote,
       kFloats},
      math("hardsigmoid", hardsigmoid(x)),
      math("hardswish", hardswish(x)),
      math("silu", silu(x)),
      {"gelu", {"self"}, gelu(x), kPromote, kFloats, {is("approximate", "none")}},
      {"gelu", {"self"}, gelu_tanh(x), kPromote, kFloats, {is("approximate", "tanh")}},

      // Comparisons and logic.
      binary("eq.Tensor eq.Scalar", equal(x, y), kCompare),
      binary("ne.Tensor ne.Scalar", unequal(x, y), kCompare),
      binary("lt.Tensor lt.Scalar", x < y, kCompare),
      binary("le.Tensor le.Scalar", x <= y, kCompare),
      binary("gt.Tensor gt.Scalar", x > y, kCompare),
      binary("ge.Tensor ge.Scalar", x >= y, kCompare),
      {"isnan", {"self"}, unequal(x, x), kCompare},
      {"isinf", {"self"}, call(kAbs, x) >= HUGE_VAL, kCompare, kFloats},
      {"logical_not", {"self"}, x ^ 1, kLogical},
      binary("logical_and", x & y, kLogical),
      binary("logical_or", x | y, kLogical),
      binary("logical_xor", x ^ y, kLogical),
      {"bitwise_not", {"self"}, x ^ 1, kPromote, kBools},
      {"bitwise_not", {"self"}, ~x, kPromote, kIntegers},
      binary("bitwise_and.Tensor bitwise_and.Scalar", x & y, kPromote, kBits),
      binary("bitwise_or.Tensor bitwise_or.Scalar", x | y, kPromote, kBits),
      binary("bitwise_xor.Tensor bitwise_xor.Scalar", x ^ y, kPromote, kBits),

      // Reductions.
      reduction("sum sum.dim_IntList", Reduction::kSum, kResult, kNumbers),
      reduction("mean mean.dim", Reduction::kSum, kResult, kFloats, x / y),
      reduction("prod prod.dim_int", Reduction::kProduct, kResult, kNumbers),
      reduction("amax max", Reduction::kMax, kResult, kAnyKind),
      reduction("amin min", Reduction::kMin, kResult, kAnyKind),
      reduction("any any.dim", Reduction::kMax, kLogical, kAnyKind),
      reduction("all all.dim", Reduction::kMin, kLogical, kAnyKind),

      // Only where they are small; see match.cpp.
      matmul("mm bmm", {"self", "mat2"}, x),
      matmul("addmm", {"mat1", "mat2", "self"}, x + y, {is("alpha", 1), is("beta", 1)}),
  };
}

}  // namespace
}  // namespace table

std::span<const OpDef> op_table() {
  static const auto* const rows = [] {
    auto* all = new std::vector(table::formula_rows());
    for (const Movement& movement : movements()) {
      all->push_back({.aten = movement.aten,
                      .typing = Typing::kResult,
                      .shape = OpDef::Shape::kMovement,
                      .rewrite = movement.rewrite});
    }
    return all;
  }();
  return *rows;
}

std::span<const OpDef* const> rows_for(std::string_view op) {
  static const auto by_name = [] {
    std::map<std::string, std::vector<const OpDef*>, std::less<>> rows;
    for (const OpDef& row : op_table()) {
      for (const std::string_view name : words(row.aten)) {
        rows["aten::" + std::string(name)].push_back(&row);
      }
    }
    return rows;
  }();
  const auto found = by_name.find(op);
  return found == by_name.end() ? std::span<const OpDef* const>() : found->second;
}

std::vector<std::string_view> words(std::string_view list) {
  std::vector<std::string_view> items;
  while (!list.empty()) {
    items.push_back(list.substr(0, list.find(' ')));
    list.remove_prefix(std::min(items.back().size() + 1, list.size()));
  }
  return items;
}

}  // namespace opbridge
