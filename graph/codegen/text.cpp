#include "graph/codegen/text.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <map>
#include <vector>

#include "kernels/base/error.h"

namespace opbridge {
namespace {

void count_uses(const Expr& part, std::map<const void*, int>& uses) {
  if (++uses[part.identity()] != 1) return;
  for (const Expr& input : part.inputs()) count_uses(input, uses);
}

std::string applied(Primitive primitive, const std::vector<std::string>& inputs) {
  const std::string_view spelling = info_of(primitive).spelling;
  if (std::isalpha(spelling[0]) != 0) return concat(spelling, "(", join(inputs), ")");
  if (inputs.size() == 1) return concat("(", spelling, inputs[0], ")");
  if (inputs.size() == 2) return concat("(", inputs[0], " ", spelling, " ", inputs[1], ")");
  return concat("(", inputs[0], " ? ", inputs[1], " : ", inputs[2], ")");
}

}  // namespace

std::string SizeNames::argument(const Size& size) {
  const auto position = std::ranges::find(arguments_, size) - arguments_.begin();
  if (position == std::ssize(arguments_)) arguments_.push_back(size);
  return concat("n", position);
}

std::string SizeNames::size(const Size& size) {
  return size.constant() ? literal(*size.constant()) : argument(size);
}

std::string SizeNames::varying_part(const Index& index, const TermText& term) {
  std::string text;
  for (std::size_t axis = 0; axis < index.strides.size(); ++axis) {
    if (index.strides[axis] != 0) text += concat(" + i", axis, " * ", size(index.strides[axis]));
  }
  for (const auto& [id, multiple] : index.terms) {
    text += " + " + term(id);
    text += " * " + size(multiple);
  }
  return text;
}

std::string SizeNames::index(const Index& index, const TermText& term) {
  const std::string offset = size(index.offset);
  return concat("(", offset, varying_part(index, term), ")");
}

std::string SizeNames::address(const Fused::Access& access, const TermText& term) {
  const Size& offset = access.index.offset;
  const std::string start = concat("p", access.tensor, offset == 0 ? "" : " + " + argument(offset));
  return start + varying_part(access.index, term);
}

std::string formula_text(const Expr& formula, std::span<const std::string> operands,
                         const std::function<std::string(double)>& constant,
                         const std::string& prefix, Code& code) {
  std::map<const void*, int> uses;
  count_uses(formula, uses);
  std::map<const void*, std::string> names;
  const std::function<std::string(const Expr&)> text_of = [&](const Expr& part) {
    if (part.primitive() == Primitive::kOperand) return operands[part.position()];
    if (part.primitive() == Primitive::kConstant) return constant(part.number());
    if (const auto known = names.find(part.identity()); known != names.end()) return known->second;
    std::vector<std::string> inputs;
    for (const Expr& input : part.inputs()) inputs.push_back(text_of(input));
    if (uses[part.identity()] == 1) return applied(part.primitive(), inputs);
    const std::string name = concat(prefix, "_", names.size());
    code.line("const auto ", name, " = ", applied(part.primitive(), inputs), ";");
    return names[part.identity()] = name;
  };
  return text_of(formula);
}

std::string zero_unless(const std::vector<std::string>& tests, const std::string& value) {
  if (tests.empty()) return value;
  return concat(join(tests, " && "), " ? ", value, " : decltype(", value, "){}");
}

std::string literal(double value) {
  const std::string sign = std::signbit(value) ? "-" : "";
  if (std::isnan(value)) return "__builtin_nan(\"\")";
  if (std::isinf(value)) return sign + "__builtin_huge_val()";
  std::array<char, 32> digits{};
  std::to_chars(digits.data(), digits.data() + digits.size(), std::abs(value),
                std::chars_format::hex);
  return sign + "0x" + digits.data();
}

std::string literal(std::int64_t value) {
  return value == INT64_MIN ? concat("(", value + 1, "L - 1)") : std::to_string(value) + "L";
}

std::string_view memory_type(DType dtype) {
  switch (dtype) {
    case DType::kBool:
    case DType::kUInt8:
      return "unsigned char";
    case DType::kInt8:
      return "signed char";
    case DType::kInt16:
      return "short";
    case DType::kInt32:
      return "int";
    case DType::kInt64:
      return "long";
    case DType::kFloat16:
      return "Half";
    case DType::kBFloat16:
      return "BFloat16";
    default:
      return dtype == DType::kFloat32 ? "float" : "double";
  }
}

std::string_view name_of(Reduction reduction) {
  constexpr std::array kNames{"kSum", "kProduct", "kMax", "kMin"};
  return kNames.at(static_cast<std::size_t>(reduction));
}

std::string identity_of(const Fused::Term& term, std::string (*real)(double)) {
  if (term.reduction == Reduction::kSum) return "0";
  if (term.reduction == Reduction::kProduct) return "1";
  const bool is_max = term.reduction == Reduction::kMax;
  if (term.compute == DType::kBool) return is_max ? "0" : "1";
  if (is_inexact(term.dtype)) return real(is_max ? -HUGE_VAL : HUGE_VAL);
  if (term.dtype == DType::kInt32) return literal(std::int64_t{is_max ? INT32_MIN : INT32_MAX});
  return literal(is_max ? INT64_MIN : INT64_MAX);
}

}  // namespace opbridge
