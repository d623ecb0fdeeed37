#include "graph/offload/match/activations.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <map>
#include <set>

#include "graph/ir/edit.h"
#include "graph/offload/composite.h"

namespace opbridge {
namespace {

using Kind = cpu::Activation::Kind;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr std::size_t kMostNodes = 12;
/// With larger constants, a formula may rely on rounding or overflow, which algebra does not see.
constexpr double kLargestConstant = 8;

/// The coefficients of 1, x, x^2 and x^3.
using Cubic = std::array<double, 4>;
constexpr Cubic kZero{};
constexpr Cubic kOne{1};
constexpr Cubic kX{0, 1};
constexpr Cubic kHalf{0.5};

enum class Curve : std::uint8_t { kNone, kClamp, kTanh, kErf };

/// plain(x) + factor(x) * curve(inner(x))
struct Form {
  Cubic plain{};
  Cubic factor{};
  Curve curve = Curve::kNone;
  Cubic inner{};
  double low = -kInfinity;
  double high = kInfinity;

  [[nodiscard]] std::optional<double> constant() const {
    return curve == Curve::kNone && plain == Cubic{plain[0]} ? std::optional(plain[0])
                                                             : std::nullopt;
  }
  /// Whether it is nothing but a clamp of some polynomial.
  [[nodiscard]] bool is_clamp() const {
    return curve == Curve::kClamp && plain == kZero && factor == kOne;
  }
};

/// Up to the rounding of constants to float32.
bool agree(const Cubic& a, const Cubic& b) {
  return std::ranges::equal(
      a, b, [](double x, double y) { return std::abs(x - y) <= 2e-7 * std::abs(y); });
}

std::optional<Cubic> times(const Cubic& a, const Cubic& b) {
  Cubic result{};
  for (std::size_t i = 0; i < a.size(); ++i) {
    for (std::size_t j = 0; j < b.size(); ++j) {
      if (i + j < result.size()) {
        result[i + j] += a[i] * b[j];
      } else if (a[i] != 0 && b[j] != 0) {
        return std::nullopt;
      }
    }
  }
  return result;
}

std::optional<Form> times(Form a, Form b) {
  if (a.curve == Curve::kNone) std::swap(a, b);
  const std::optional<Cubic> plain = times(a.plain, b.plain);
  const std::optional<Cubic> factor = times(a.factor, b.plain);
  if (b.curve != Curve::kNone || !plain || !factor) return std::nullopt;
  a.plain = *plain;
  a.factor = *factor;
  return a;
}

std::optional<Form> plus(Form a, Form b) {
  if (a.curve == Curve::kNone) std::swap(a, b);
  if (b.curve != Curve::kNone) return std::nullopt;
  for (std::size_t i = 0; i < a.plain.size(); ++i) {
    // Terms that cancel would hide an infinity.
    if (a.plain[i] * b.plain[i] < 0) return std::nullopt;
    a.plain[i] += b.plain[i];
  }
  return a;
}

/// The maximum or the minimum of a form and a constant.
std::optional<Form> bounded(Form x, const Form& limit, bool is_maximum) {
  const std::optional<double> bound = limit.constant();
  if (x.curve == Curve::kNone) x = {kZero, kOne, Curve::kClamp, x.plain};
  if (!bound || !x.is_clamp() || !(x.low < *bound && *bound < x.high)) return std::nullopt;
  (is_maximum ? x.low : x.high) = *bound;
  return x;
}

std::optional<Form> curved(Primitive function, const Form& x) {
  if (x.curve != Curve::kNone) return std::nullopt;
  // The sigmoid of u is (1 + tanh(u / 2)) / 2.
  if (function == Primitive::kSigmoid)
    return Form{kHalf, kHalf, Curve::kTanh, *times(x.plain, kHalf)};
  return Form{kZero, kOne, function == Primitive::kTanh ? Curve::kTanh : Curve::kErf, x.plain};
}

std::optional<Form> arithmetic(Primitive op, const Form& a, const Form& b) {
  const auto is_modest = [](const Form& form) {
    return !form.constant() ||
           (std::abs(*form.constant()) <= kLargestConstant && form.constant() != 0);
  };
  if (!is_modest(a) || !is_modest(b)) return std::nullopt;
  if (op == Primitive::kAdd) return plus(a, b);
  if (op == Primitive::kMultiply) return times(a, b);
  return b.constant() ? times(a, Form{{1 / *b.constant()}}) : std::nullopt;
}

/// Empty if the formula, with these for its operands, is no Form.
std::optional<Form> form_of(const Expr& formula, std::span<const Form> operands) {
  using enum Primitive;
  std::vector<Form> inputs;
  for (const Expr& input : formula.inputs()) {
    const std::optional<Form> form = form_of(input, operands);
    if (!form) return std::nullopt;
    inputs.push_back(*form);
  }
  switch (const Primitive op = formula.primitive()) {
    case kOperand:
      return operands[formula.position()];
    case kConstant:
      return Form{{formula.number()}};
    case kAdd:
    case kMultiply:
    case kDivide:
      return arithmetic(op, inputs[0], inputs[1]);
    case kMaximum:
    case kMinimum:
      return bounded(inputs[0], inputs[1], op == kMaximum);
    case kSigmoid:
    case kTanh:
    case kErf:
      return curved(op, inputs[0]);
    default:
      return std::nullopt;
  }
}

std::vector<std::pair<Kind, Form>> list_curves() {
  using namespace formulas;
  const Expr x = Expr::operand(0);
  const std::pair<Kind, Expr> curves[] = {{Kind::kSigmoid, call(Primitive::kSigmoid, x)},
                                          {Kind::kTanh, call(Primitive::kTanh, x)},
                                          {Kind::kSilu, silu(x)},
                                          {Kind::kHardswish, hardswish(x)},
                                          {Kind::kHardsigmoid, hardsigmoid(x)},
                                          {Kind::kGelu, gelu(x)},
                                          {Kind::kGeluTanh, gelu_tanh(x)}};
  std::vector<std::pair<Kind, Form>> forms;
  for (const auto& [kind, formula] : curves)
    forms.emplace_back(kind, form_of(formula, std::array{Form{kX}}).value());
  return forms;
}

std::optional<cpu::Activation> recognise(const Form& form) {
  if (form.is_clamp() && form.inner == kX) {
    return cpu::Activation{Kind::kClamp, static_cast<float>(form.low),
                           static_cast<float>(form.high)};
  }
  static const std::vector<std::pair<Kind, Form>> kCurves = list_curves();
  for (const auto& [kind, known] : kCurves) {
    if (form.curve == known.curve && form.low == known.low && form.high == known.high &&
        agree(form.plain, known.plain) && agree(form.factor, known.factor) &&
        agree(form.inner, known.inner)) {
      return cpu::Activation{kind};
    }
  }
  return std::nullopt;
}

/// Follows a value through pointwise nodes, and keeps each result as a formula in it.
class Walk {
 public:
  Walk(const Graph& graph, const Uses& uses) : graph_(graph), uses_(uses) {}

  std::optional<FoundActivation> from(ValueId base) {
    std::optional<FoundActivation> longest;
    std::vector<std::size_t> nodes;
    forms_[base] = {kX};
    while (nodes.size() < kMostNodes && !uses_.is_output(base)) {
      waiting_.insert(uses_.readers(base).begin(), uses_.readers(base).end());
      if (waiting_.empty()) break;
      nodes.push_back(waiting_.extract(waiting_.begin()).value());
      const Node& node = graph_.nodes[nodes.back()];
      const std::optional<Form> form = evaluate(node);
      if (!form) break;
      base = node.results[0];
      forms_[base] = *form;
      const std::optional<cpu::Activation> found = recognise(*form);
      if (found && waiting_.empty()) longest = {*found, nodes};
    }
    return longest;
  }

 private:
  [[nodiscard]] std::optional<Form> operand(const Node& node, std::size_t at) const {
    if (const std::optional<double> number = scalar_operand(graph_, node, at))
      return Form{{*number}};
    const auto* tensor = node.match()->operands[at].as<Attribute::Tensor>();
    if (tensor == nullptr) return std::nullopt;
    const Value& value = graph_.values[node.operands[tensor->position]];
    const auto found = forms_.find(value.base);
    if (found == forms_.end() || !covers_base(graph_, value) ||
        !are_alike(value, graph_.values[node.results[0]])) {
      return std::nullopt;
    }
    return found->second;
  }

  [[nodiscard]] std::optional<Form> evaluate(const Node& node) const {
    const Match* match = node.match();
    if (match == nullptr || !match->is_pointwise()) return std::nullopt;
    std::vector<Form> operands;
    for (std::size_t at = 0; at < match->operands.size(); ++at) {
      const std::optional<Form> form = operand(node, at);
      if (!form) return std::nullopt;
      operands.push_back(*form);
    }
    const std::optional<Form> form = form_of(match->row->formula, operands);
    return form && !form->constant() ? form : std::nullopt;
  }

  const Graph& graph_;
  const Uses& uses_;
  std::map<ValueId, Form> forms_;
  /// The readers of those values that are still to be taken in.
  std::set<std::size_t> waiting_;
};

}  // namespace

std::optional<FoundActivation> find_activation(const Graph& graph, const Uses& uses, ValueId base) {
  return Walk(graph, uses).from(base);
}

std::optional<double> scalar_operand(const Graph& graph, const Node& node, std::size_t operand) {
  const Attribute& given = node.match()->operands[operand];
  const auto* tensor = given.as<Attribute::Tensor>();
  if (tensor == nullptr) return given.number();
  const Value value = with_constant(graph, graph.values[node.operands[tensor->position]]);
  if (!value.constant || product(value.shape) != 1 || graph.device.device_type != kDLCPU) {
    return std::nullopt;
  }
  if (value.dtype == DType::kFloat32) return *static_cast<const float*>(value.constant->data);
  if (value.dtype == DType::kFloat64) return *static_cast<const double*>(value.constant->data);
  return std::nullopt;
}

}  // namespace opbridge
