// The ops that opbridge generates code for. Import, type inference, fusion and code generation read
// this table and no other list, and the conformance test walks it.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

namespace opbridge {

/// How an op finds the dtype that it computes in, and that of its result.
enum class Typing : std::uint8_t {
  kPromote,   ///< PyTorch's promotion of the operands.
  kFloating,  ///< The same, but integers become the default float type.
  kCompare,   ///< Promotes, and gives bool.
  kLogical,   ///< Computes on bool.
  kResult,    ///< Its arguments set the result's type, and the operands are converted to that.
};

/// What happens to the operands before the formula sees them.
enum class Gathering : std::uint8_t {
  kNone,
  /// The first operand is reduced over `dim`. The formula also sees `count`, how many were in each.
  kSum,
  kProduct,
  kMax,
  kMin,
  /// The first two operands are matrices, and the formula sees their `product`.
  kMatmul,
};

/// Bits, for the kinds of dtype that an op can compute in.
enum DTypeKinds : std::uint8_t { kBools = 1, kIntegers = 2, kFloats = 4, kAnyKind = 7 };

/// Lists are separated by spaces.
struct OpDef {
  /// The ATen overloads that it serves.
  std::string_view aten;
  /// By their names in the schema. One that starts with `?` is a condition, which is 0 or 1.
  /// Neither that nor one that starts with `#` takes part in promotion.
  std::string_view operands;
  /// Valid on CPU vectors and on CUDA scalars. `K(c)` is a constant. The 16-bit floats are computed
  /// as float32 and narrow integers as int32, and the result is then rounded or wrapped.
  std::string_view formula;
  Typing typing = Typing::kPromote;
  int kinds = kAnyKind;
  /// Arguments that must have given values, as `name=value`. The first row that fits is taken.
  std::string_view when;
  Gathering gathering = Gathering::kNone;
  /// About how many simple vector instructions it takes.
  int cost = 1;
  /// The operand that PyTorch's CPU kernel for 16-bit floats reads as a float32, if it is a number
  /// or has no axes. It rounds all others to 16 bits first.
  std::string_view unrounded;

  [[nodiscard]] bool reduces() const {
    return gathering != Gathering::kNone && gathering != Gathering::kMatmul;
  }
};

[[nodiscard]] std::span<const OpDef> op_table();

/// The rows for an op such as `aten::add.Tensor`.
[[nodiscard]] std::span<const OpDef* const> rows_for(std::string_view op);

/// The items of one of a row's lists.
[[nodiscard]] std::vector<std::string_view> words(std::string_view list);

/// The names that the row's formula sees, in order.
[[nodiscard]] std::vector<std::string_view> formula_parameters(const OpDef& row);

}  // namespace opbridge
