#include "bridge/formulas/arithmetic.h"

#include <ATen/core/Tensor.h>

#include <cmath>
#include <map>

namespace opbridge {
namespace {

/// With the sign of `b`, as in Python.
double modulo(double a, double b) {
  const double rest = std::fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

double size_of(const Operands& operands, double tensor, double axis) {
  return static_cast<double>(
      operands.tensors[static_cast<std::size_t>(tensor)].sizes()[static_cast<std::size_t>(axis)]);
}

double scalar_of(const Operands& operands, double /*unused*/, double position) {
  const c10::IValue& scalar = operands.scalars[static_cast<std::size_t>(position)];
  return scalar.isInt() ? static_cast<double>(scalar.toInt()) : scalar.toDouble();
}

}  // namespace

Arithmetic::Step Arithmetic::step_named(const std::string& name) {
  using In = const Operands&;
  using Table = std::map<std::string, decltype(Step::function)>;
  static const Table of_one{
      {"scalar", scalar_of},
      {"floor", [](In, double, double b) { return std::floor(b); }},
      {"ceil", [](In, double, double b) { return std::ceil(b); }},
      {"trunc", [](In, double, double b) { return std::trunc(b); }},
      {"abs", [](In, double, double b) { return std::abs(b); }},
      {"sqrt", [](In, double, double b) { return std::sqrt(b); }},
      {"not", [](In, double, double b) { return 1 - b; }},
  };
  static const Table of_two{
      {"size", size_of},
      {"+", [](In, double a, double b) { return a + b; }},
      {"*", [](In, double a, double b) { return a * b; }},
      {"/", [](In, double a, double b) { return a / b; }},
      {"//", [](In, double a, double b) { return std::round((a - modulo(a, b)) / b); }},
      {"%", [](In, double a, double b) { return modulo(a, b); }},
      {"**", [](In, double a, double b) { return std::pow(a, b); }},
      {"min", [](In, double a, double b) { return std::min(a, b); }},
      {"max", [](In, double a, double b) { return std::max(a, b); }},
      {"==", [](In, double a, double b) { return a == b ? 1.0 : 0.0; }},
      {"!=", [](In, double a, double b) { return a != b ? 1.0 : 0.0; }},
      {"<", [](In, double a, double b) { return a < b ? 1.0 : 0.0; }},
      {"<=", [](In, double a, double b) { return a <= b ? 1.0 : 0.0; }},
      {">", [](In, double a, double b) { return a > b ? 1.0 : 0.0; }},
      {">=", [](In, double a, double b) { return a >= b ? 1.0 : 0.0; }},
  };
  return of_one.contains(name) ? Step{0, of_one.at(name), false} : Step{0, of_two.at(name), true};
}

Arithmetic::Arithmetic(const std::vector<Token>& tokens) {
  for (const Token& token : tokens) {
    const auto* number = std::get_if<double>(&token);
    steps_.push_back(number != nullptr ? Step{*number} : step_named(std::get<std::string>(token)));
  }
}

double Arithmetic::evaluate(const Operands& operands) const {
  c10::SmallVector<double, 16> values;
  for (const Step& step : steps_) {
    if (step.function == nullptr) {
      values.push_back(step.number);
      continue;
    }
    const double b = step.takes_two ? values.pop_back_val() : values.back();
    values.back() = step.function(operands, values.back(), b);
    if (!std::isfinite(values.back())) return NAN;
  }
  return values.back();
}

}  // namespace opbridge
