// One op's parsed signature. docs/signatures.md has the language.
//
// The dispatcher schema, the argument checks, output allocation and the meta kernel all read this,
// so they cannot disagree.
#pragma once

#include <algorithm>
#include <array>
#include <bitset>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "kernels/base/dtype.h"

namespace opbridge {

inline constexpr std::size_t kMaxSignatureBytes = 16384;
/// Parameters and outputs together, and separately the arguments of a call clause.
inline constexpr std::size_t kMaxParameters = 128;
inline constexpr std::size_t kMaxDTypeVariables = 8;
inline constexpr std::size_t kMaxExtentVariables = 64;
/// Axes written out in one shape.
inline constexpr std::size_t kMaxAxes = 16;
/// Items in a list such as `int[2]`.
inline constexpr std::size_t kMaxListLength = 16;
/// Numbers, variables and parentheses in one extent.
inline constexpr std::size_t kMaxExtentTerms = 64;
/// In bytes, for `@align`.
inline constexpr std::size_t kMaxAlignment = 4096;

using Literal = std::variant<std::int64_t, double, bool>;

/// An integer expression. The last term is the root, and operands come before their users.
struct Extent {
  enum class Op : std::uint8_t {
    kNumber,
    kVariable,
    kAdd,
    kSubtract,
    kMultiply,
    kDivide,
    kModulo,
    kMin,
    kMax,
  };
  struct Term {
    Op op = Op::kNumber;
    /// The number, or an index into Signature::variables.
    std::int64_t value = 0;
    std::size_t left = 0;
    std::size_t right = 0;
  };

  std::vector<Term> terms;
  std::string text;
  std::size_t position = 0;
  /// `dyn K`: one variable, whose value the kernel chooses.
  bool dynamic = false;

  /// For an extent that is one bare variable.
  [[nodiscard]] std::size_t variable() const { return static_cast<std::size_t>(terms[0].value); }
};

/// An input or an output.
struct Parameter {
  enum class Kind : std::uint8_t { kTensor, kInt, kFloat, kBool, kChoice };

  std::string name;
  /// Of the name in Signature::text, in bytes.
  std::size_t position = 0;
  Kind kind = Kind::kTensor;
  /// For an enumeration, an index into `choices`. For a list of numbers, the first item's.
  std::optional<Literal> default_value;
  std::vector<std::string> choices;

  /// For `int[n]` and `float[n]`, one for each item.
  struct Item {
    Literal default_value;
    /// Of an int: `name[i]`, among Signature::variables.
    std::size_t variable = 0;
  };
  std::vector<Item> items;

  /// A tensor has a fixed dtype, or else `variable` indexes Signature::dtype_variables.
  /// For an int that is not optional, `variable` indexes Signature::variables.
  std::optional<DType> dtype;
  std::size_t variable = 0;

  /// Whether the shape starts with `...`. `extents` are the axes after it.
  bool leading = false;
  std::vector<Extent> extents;
  /// `[*]`, which has neither of those.
  bool any_shape = false;
  /// For an output: the input whose shape and layout it has.
  std::optional<std::size_t> like;

  /// A list of tensors of one dtype, each of any shape.
  bool list = false;
  /// `rng(n)`: an int64[n] that callers do not pass. It is drawn from the host's generator.
  bool random = false;
  bool optional = false;
  bool mut = false;
  bool saved = false;
  bool nograd = false;
  bool zeros = false;
  bool strided = false;

  /// For an optional output: the input whose presence decides.
  std::size_t present_with = 0;

  [[nodiscard]] bool is_tensor() const { return kind == Kind::kTensor; }
  [[nodiscard]] bool is_extent() const { return kind == Kind::kInt && !optional && items.empty(); }
  [[nodiscard]] bool may_have_derivative() const {
    return !nograd && (!dtype || is_inexact(*dtype));
  }
  [[nodiscard]] bool is_dynamic() const {
    return std::any_of(extents.begin(), extents.end(), [](const Extent& e) { return e.dynamic; });
  }

  /// The rank in the name of a kernel whose `...` has `leading_rank` axes.
  [[nodiscard]] std::size_t rank(std::size_t leading_rank) const {
    return any_shape ? 1 : extents.size() + (leading ? leading_rank : 0);
  }
};

constexpr Parameter::Kind kind_of(const Literal& literal) {
  if (std::holds_alternative<bool>(literal)) return Parameter::Kind::kBool;
  return std::holds_alternative<double>(literal) ? Parameter::Kind::kFloat : Parameter::Kind::kInt;
}

/// One argument of the kernel.
struct CallArgument {
  enum class Source : std::uint8_t { kParameter, kVariable, kLiteral };
  Source source = Source::kParameter;
  std::size_t index = 0;
  Literal literal;
  /// Of a list of numbers, whose items are an argument each.
  std::size_t item = 0;
};

/// One axis of one input. It gives `unknown` its value if that has none yet, and is then checked.
struct BindStep {
  std::size_t parameter = 0;
  std::size_t axis = 0;
  std::optional<std::size_t> unknown;
};

enum class Autocast : std::uint8_t { kPromote, kLower, kFloat32, kWidest };

struct Signature {
  std::string name;
  /// As written, without the name, and with each run of white space made one space.
  std::string text;

  /// Inputs, then outputs.
  std::vector<Parameter> parameters;
  std::size_t input_count = 0;

  std::vector<std::string> dtype_variables;
  /// Extent variables and int parameters.
  std::vector<std::string> variables;
  std::vector<BindStep> bind_steps;
  /// The variables that have a value before the kernel runs, whichever optional inputs are absent.
  std::bitset<kMaxExtentVariables> always_bound;
  /// Those that the kernel chooses.
  std::vector<std::size_t> dynamic_variables;

  /// The kernel's name before mangling, and its arguments, whether or not there was a call clause.
  std::string symbol;
  std::vector<CallArgument> call;

  bool rowwise = false;
  bool broadcast = false;
  bool no_capture = false;
  std::size_t alignment = 64;
  /// Whether `@align` gave it.
  bool states_alignment = false;
  Autocast autocast = Autocast::kPromote;
  /// Set by `@device`: whether the kernel's own name, with no prefix, serves the CPU and CUDA.
  std::optional<std::array<bool, 2>> devices;
  bool has_mut = false;
  bool has_random = false;

  [[nodiscard]] bool is_output(std::size_t parameter) const { return parameter >= input_count; }
  [[nodiscard]] bool is_written(std::size_t parameter) const {
    return is_output(parameter) || parameters[parameter].mut;
  }
  [[nodiscard]] std::optional<std::size_t> find(std::string_view parameter_name) const;
  [[nodiscard]] std::optional<std::size_t> find_variable(std::string_view variable_name) const;
  /// For "grad_x", the index of `x`.
  [[nodiscard]] std::optional<std::size_t> find_differentiated(std::string_view gradient) const {
    return gradient.starts_with("grad_") ? find(gradient.substr(5)) : std::nullopt;
  }
};

/// Parses `[name] (parameters) -> (outputs) [= call] [@decorators]`. A name in the text wins over
/// `default_name`. Throws Error, showing the line with a caret, if no op could have this signature.
[[nodiscard]] Signature parse_signature(std::string_view default_name, std::string_view text);

/// Whether two signatures' texts differ only in their spaces.
[[nodiscard]] bool is_same_text(std::string a, std::string b);

/// Whether `text` is ASCII letters, digits and underscores, and does not start with a digit.
[[nodiscard]] bool is_identifier(std::string_view text);

}  // namespace opbridge
