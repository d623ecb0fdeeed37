#include "graph/ir/op_table.h"

#include <map>
#include <string>

namespace opbridge {
namespace {

using enum Typing;
using enum Gathering;

constexpr int kNumbers = kIntegers | kFloats;
constexpr int kBits = kBools | kIntegers;

constexpr OpDef math(std::string_view aten, std::string_view formula, int cost) {
  return {aten, "self", formula, kFloating, kFloats, "", kNone, cost};
}

constexpr OpDef comparison(std::string_view aten, std::string_view formula) {
  return {aten, "self other", formula, kCompare};
}

constexpr OpDef power(std::string_view when, std::string_view formula, int kinds, int cost = 1) {
  return {"pow.Tensor_Scalar", "self", formula, kResult, kinds, when, kNone, cost};
}

constexpr OpDef reduction(std::string_view aten, Gathering gathering, Typing typing = kResult) {
  return {aten, "self", "self", typing, kAnyKind, "", gathering, 2};
}

constexpr OpDef kOps[] = {
    // Copies, casts and fills.
    {"clone _to_copy lift_fresh_copy", "self", "self", kResult},
    {"copy", "src", "src", kResult},
    {"full full_like new_full", "fill_value", "fill_value", kResult},
    {"fill.Scalar fill.Tensor", "value", "value", kResult},
    {"scalar_tensor", "s", "s", kResult},
    {"zeros zeros_like new_zeros zero", "", "K(0)", kResult},
    {"ones ones_like new_ones", "", "K(1)", kResult},

    // Arithmetic.
    {"add.Tensor add.Scalar", "self other", "self + other", kPromote, kAnyKind, "alpha=1"},
    {"add.Tensor add.Scalar", "self other #alpha", "self + alpha * other", kPromote, kNumbers},
    {"sub.Tensor sub.Scalar", "self other", "self - other", kPromote, kNumbers, "alpha=1"},
    {"sub.Tensor sub.Scalar", "self other #alpha", "self - alpha * other", kPromote, kNumbers},
    {"rsub.Tensor rsub.Scalar", "self other #alpha", "other - alpha * self", kPromote, kNumbers},
    {"mul.Tensor mul.Scalar", "self other", "self * other", kPromote, kAnyKind, "", kNone, 1,
     "other"},
    {"div.Tensor div.Scalar", "self other", "self / other", kFloating, kFloats, "", kNone, 5,
     "other"},
    {"neg", "self", "-self", kPromote, kNumbers},
    {"abs", "self", "abs(self)", kPromote, kNumbers},
    {"sign sgn", "self", "self > K(0) ? K(1) : self < K(0) ? K(-1) : K(0)"},
    {"floor", "self", "floor(self)", kPromote, kFloats},
    {"ceil", "self", "ceil(self)", kPromote, kFloats},
    {"trunc", "self", "trunc(self)", kPromote, kFloats},
    {"round", "self", "round(self)", kPromote, kFloats},
    power("exponent=1", "self", kNumbers),
    power("exponent=2", "self * self", kNumbers),
    power("exponent=3", "self * self * self", kNumbers),
    power("exponent=0.5", "sqrt(self)", kFloats, 8),
    power("exponent=-0.5", "K(1) / sqrt(self)", kFloats, 12),
    power("exponent=-1", "K(1) / self", kFloats, 5),
    power("exponent=-2", "K(1) / (self * self)", kFloats, 5),

    // Choices.
    {"maximum", "self other", "maximum(self, other)"},
    {"minimum", "self other", "minimum(self, other)"},
    {"clamp clamp.Tensor", "self min", "maximum(self, min)", kPromote, kNumbers, "max=None"},
    {"clamp clamp.Tensor", "self max", "minimum(self, max)", kPromote, kNumbers, "min=None"},
    {"clamp clamp.Tensor", "self min max", "minimum(maximum(self, min), max)", kPromote, kNumbers},
    {"clamp_min clamp_min.Tensor", "self min", "maximum(self, min)", kPromote, kNumbers},
    {"clamp_max clamp_max.Tensor", "self max", "minimum(self, max)", kPromote, kNumbers},
    {"where.self", "?condition self other", "condition != K(0) ? self : other"},
    {"masked_fill.Scalar", "self ?mask value", "mask != K(0) ? value : self", kResult},

    // Functions.
    math("reciprocal", "K(1) / self", 5),
    math("sqrt", "sqrt(self)", 8),
    math("rsqrt", "K(1) / sqrt(self)", 12),
    math("exp", "exp(self)", 14),
    math("expm1", "expm1(self)", 18),
    math("log", "log(self)", 24),
    math("log2", "log2(self)", 24),
    math("log10", "log10(self)", 24),
    math("log1p", "log1p(self)", 32),
    math("tanh", "tanh(self)", 24),
    math("sigmoid", "sigmoid(self)", 22),
    math("erf", "erf(self)", 32),

    // Activations. All keep NaN.
    {"relu", "self", "self <= K(0) ? K(0) : self", kPromote, kNumbers},
    {"leaky_relu", "self #negative_slope", "self > K(0) ? self : self * negative_slope", kPromote,
     kFloats, "", kNone, 1, "negative_slope"},
    {"hardtanh", "self #min_val #max_val", "minimum(maximum(self, min_val), max_val)", kPromote,
     kFloats},
    math("hardsigmoid", "minimum(maximum(self + K(3), K(0)), K(6)) / K(6)", 8),
    math("hardswish", "self * minimum(maximum(self + K(3), K(0)), K(6)) / K(6)", 8),
    math("silu", "self * sigmoid(self)", 24),
    {"gelu", "self", "self * K(0.5) * (K(1) + erf(self * K(0.7071067811865476)))", kPromote,
     kFloats, "approximate=none", kNone, 36},
    {"gelu", "self",
     "self * sigmoid(K(1.5957691216057308) * (self + K(0.044715) * self * self * self))", kPromote,
     kFloats, "approximate=tanh", kNone, 28},

    // Comparisons and logic.
    comparison("eq.Tensor eq.Scalar", "self == other"),
    comparison("ne.Tensor ne.Scalar", "self != other"),
    comparison("lt.Tensor lt.Scalar", "self < other"),
    comparison("le.Tensor le.Scalar", "self <= other"),
    comparison("gt.Tensor gt.Scalar", "self > other"),
    comparison("ge.Tensor ge.Scalar", "self >= other"),
    {"isnan", "self", "self != self", kCompare},
    {"isinf", "self", "self == self && self - self != K(0)", kCompare, kFloats},
    {"logical_not", "self", "self ^ K(1)", kLogical},
    {"logical_and", "self other", "self & other", kLogical},
    {"logical_or", "self other", "self | other", kLogical},
    {"logical_xor", "self other", "self ^ other", kLogical},
    {"bitwise_not", "self", "self ^ K(1)", kPromote, kBools},
    {"bitwise_not", "self", "~self", kPromote, kIntegers},
    {"bitwise_and.Tensor bitwise_and.Scalar", "self other", "self & other", kPromote, kBits},
    {"bitwise_or.Tensor bitwise_or.Scalar", "self other", "self | other", kPromote, kBits},
    {"bitwise_xor.Tensor bitwise_xor.Scalar", "self other", "self ^ other", kPromote, kBits},

    // Reductions.
    {"sum sum.dim_IntList", "self", "self", kResult, kNumbers, "", kSum, 3},
    {"mean mean.dim", "self", "self / count", kResult, kFloats, "", kSum, 3},
    {"prod prod.dim_int", "self", "self", kResult, kNumbers, "", kProduct, 2},
    reduction("amax max", kMax),
    reduction("amin min", kMin),
    reduction("any any.dim", kMax, kLogical),
    reduction("all all.dim", kMin, kLogical),

    // Only where they are small; see match.cpp.
    {"mm bmm", "self mat2", "product", kPromote, kFloats, "", kMatmul},
    {"addmm", "mat1 mat2 self", "product + self", kPromote, kFloats, "alpha=1 beta=1", kMatmul},
};

}  // namespace

std::span<const OpDef> op_table() { return kOps; }

std::span<const OpDef* const> rows_for(std::string_view op) {
  static const auto by_name = [] {
    std::map<std::string, std::vector<const OpDef*>, std::less<>> rows;
    for (const OpDef& row : kOps) {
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

std::vector<std::string_view> formula_parameters(const OpDef& row) {
  std::vector<std::string_view> names = words(row.operands);
  for (std::string_view& name : names) name.remove_prefix(name.find_first_not_of("?#"));
  if (row.reduces()) names.emplace_back("count");
  if (row.gathering == kMatmul) {
    names.erase(names.begin());
    names.front() = "product";
  }
  return names;
}

}  // namespace opbridge
