// The ops that opbridge generates code for. Import, type inference, the passes and both targets
// read this table, and the conformance test walks it.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include "graph/ir/expr.h"

namespace opbridge {

struct Attribute;
struct Rewrite;
class TracedCall;

/// How an op finds the dtype that it computes in, and that of its result.
enum class Typing : std::uint8_t {
  kPromote,   ///< PyTorch's promotion of the operands.
  kFloating,  ///< The same, but integers become the default float type.
  kCompare,   ///< Promotes, and gives bool.
  kLogical,   ///< Computes on bool.
  kResult,    ///< Its arguments set the result's type, and the operands are converted to that.
};

enum class Reduction : std::uint8_t { kSum, kProduct, kMax, kMin };

/// Bits, for the kinds of dtype that an op can compute in.
enum DTypeKinds : std::uint8_t {
  kBools = 1,
  kIntegers = 2,
  kHalfFloats = 4,
  kWideFloats = 8,
  kFloats = kHalfFloats | kWideFloats,
  kAnyKind = kBools | kIntegers | kFloats,
};

/// One row of the table.
struct OpDef {
  struct Operand {
    /// When a number is rounded, on its way into an op on 16-bit floats.
    enum class Rounding : std::uint8_t { kOnCpu, kNever, kAlways };

    Operand(const char* schema_name) : name(schema_name) {}

    std::string_view name;
    /// Whether it takes part in type promotion.
    bool promotes = true;
    /// With kNever, the CPU does not round a tensor with no axes either.
    Rounding rounding = Rounding::kOnCpu;
    /// Whether it is an integer for which 0 is an error.
    bool is_divisor = false;
  };

  /// An argument that must have a certain value.
  struct Condition {
    std::string_view name;
    std::function<bool(const Attribute&)> holds;
  };

  enum class Shape : std::uint8_t {
    kPointwise,
    /// The operand is reduced over `dim`. The formula gets that, and how many were in each.
    kReduction,
    /// The first two operands are matrices. The formula gets their product in place of both.
    kMatmul,
    /// `rewrite` says where each element comes from, and there are no operands and no formula.
    kMovement,
  };

  /// The ATen overloads that it serves, with spaces between them.
  std::string_view aten;
  std::vector<Operand> operands;
  /// The 16-bit floats are computed as float32 and narrow integers as int32, and the result is then
  /// rounded or wrapped.
  Expr formula = 0;
  Typing typing = Typing::kPromote;
  int kinds = kAnyKind;
  /// The first row that fits is taken.
  std::vector<Condition> when;
  Shape shape = Shape::kPointwise;
  Reduction reduction = Reduction::kSum;
  Rewrite (*rewrite)(TracedCall& call) = nullptr;
};

[[nodiscard]] std::span<const OpDef> op_table();

/// The rows for an op such as `aten::add.Tensor`.
[[nodiscard]] std::span<const OpDef* const> rows_for(std::string_view op);

/// The items of a list with spaces between them.
[[nodiscard]] std::vector<std::string_view> words(std::string_view list);

}  // namespace opbridge
