#include "graph/offload/match/activations.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <map>
#include <numbers>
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
constexpr Cubic kHalfX{0, 0.5};

enum class Curve : std::uint8_t { kNone, kClamp, kSigmoid, kTanh, kErf };

/// plain(x) + factor(x) * curve(inner(x))
struct Form {
  Cubic plain{};
  Cubic factor{};
  Curve curve = Curve::kNone;
  Cubic inner{};
  double low = 0;
  double high = 0;
};

struct Known {
  std::string_view name;
  Kind kind;
  Form form;
};

constexpr double kRootTwoOverPi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;

/// The first that fits is taken. The op of each name has that row's form.
constexpr Known kKnown[] = {
    {"relu", Kind::kClamp, {kZero, kOne, Curve::kClamp, kX, 0, kInfinity}},
    {"relu6", Kind::kClamp, {kZero, kOne, Curve::kClamp, kX, 0, 6}},
    {"sigmoid", Kind::kSigmoid, {kZero, kOne, Curve::kSigmoid, kX}},
    {"tanh", Kind::kTanh, {kZero, kOne, Curve::kTanh, kX}},
    {"silu", Kind::kSilu, {kZero, kX, Curve::kSigmoid, kX}},
    {"hardswish", Kind::kHardswish, {kZero, {0, 1. / 6}, Curve::kClamp, {3, 1}, 0, 6}},
    {"hardsigmoid", Kind::kHardsigmoid, {kZero, {1. / 6}, Curve::kClamp, {3, 1}, 0, 6}},
    {"gelu", Kind::kGelu, {kHalfX, kHalfX, Curve::kErf, {0, 1 / std::numbers::sqrt2}}},
    {"gelu",
     Kind::kGeluTanh,
     {kHalfX, kHalfX, Curve::kTanh, {0, kRootTwoOverPi, 0, kRootTwoOverPi * 0.044715}}},
};

/// Up to the rounding of constants to float32.
bool agree(const Cubic& a, const Cubic& b) {
  return std::ranges::equal(
      a, b, [](double x, double y) { return std::abs(x - y) <= 2e-7 * std::abs(y); });
}

std::optional<FoundActivation> name_form(const Form& form) {
  const auto has_shape_of = [&](const Form& other) {
    return form.curve == other.curve && agree(form.plain, other.plain) &&
           agree(form.factor, other.factor) && agree(form.inner, other.inner);
  };
  const auto found = [&](std::string_view name, Kind kind) {
    return FoundActivation{name,
                           {kind, static_cast<float>(form.low), static_cast<float>(form.high)}};
  };
  for (const Known& known : kKnown) {
    if (has_shape_of(known.form) && form.low == known.form.low && form.high == known.form.high) {
      return found(known.name, known.kind);
    }
  }
  if (has_shape_of(kKnown[0].form) && form.low < form.high) return found("clip", Kind::kClamp);
  return std::nullopt;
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

/// An op of one tensor, whose other arguments are numbers.
std::optional<Form> apply(std::string_view op, const Call& call, const Form& x) {
  if (x.curve != Curve::kNone) return std::nullopt;
  const auto number = [&](std::string_view name, double absent) {
    const Attribute* given = call.find(name);
    if (given == nullptr || given->as<std::monostate>() != nullptr) return absent;
    return given->number().value_or(std::nan(""));
  };
  const auto curve = [&](Curve kind, double low = 0, double high = 0) {
    return Form{kZero, kOne, kind, x.plain, low, high};
  };
  if (op == "pow" && number("exponent", 0) == 2) return times(x, x);
  if (op == "pow" && number("exponent", 0) == 3) {
    const std::optional<Form> square = times(x, x);
    return square ? times(*square, x) : std::nullopt;
  }
  if (op == "tanh") return curve(Curve::kTanh);
  if (op == "erf") return curve(Curve::kErf);
  if (op == "relu") return curve(Curve::kClamp, 0, kInfinity);
  if (op == "hardtanh") return curve(Curve::kClamp, number("min_val", -1), number("max_val", 1));
  if (op.starts_with("clamp")) {
    return curve(Curve::kClamp, number("min", -kInfinity), number("max", kInfinity));
  }
  const Known* known = std::ranges::find(kKnown, op, &Known::name);
  if (known == std::end(kKnown) || x.plain != kX) return std::nullopt;
  const Attribute* approximate = call.find("approximate");
  if (approximate != nullptr && *approximate->as<std::string>() == "tanh") ++known;
  return known->form;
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
      if (std::optional<FoundActivation> found = name_form(*form); found && waiting_.empty()) {
        longest = std::move(found);
        longest->nodes = nodes;
      }
    }
    return longest;
  }

 private:
  [[nodiscard]] std::optional<Form> operand(const Node& node, std::size_t at) const {
    if (const std::optional<double> number = scalar_operand(graph_, node, at)) {
      const bool is_modest = std::abs(*number) <= kLargestConstant && *number != 0;
      return is_modest ? std::optional(Form{{*number}}) : std::nullopt;
    }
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
    if (node.match() == nullptr || node.match()->operands.empty()) return std::nullopt;
    const std::string_view op = aten_name(node);
    const std::optional<Form> a = operand(node, 0);
    if (!a) return std::nullopt;
    if (op != "add" && op != "mul" && op != "div") {
      return node.operands.size() == 1 ? apply(op, std::get<Call>(node.work), *a) : std::nullopt;
    }
    const std::optional<Form> b = operand(node, 1);
    if (!b || node.match()->operands.size() != 2) return std::nullopt;
    if (op == "add") return plus(*a, *b);
    if (op == "mul") return times(*a, *b);
    const std::optional<double> divisor = scalar_operand(graph_, node, 1);
    return divisor ? times(*a, Form{{1 / *divisor}}) : std::nullopt;
  }

  const Graph& graph_;
  const Uses& uses_;
  std::map<ValueId, Form> forms_;
  /// The readers of those values that are still to be taken in.
  std::set<std::size_t> waiting_;
};

}  // namespace

std::vector<std::string_view> activation_names() {
  std::vector<std::string_view> names{"clip"};
  for (const Known& known : kKnown) {
    if (known.name != names.back()) names.push_back(known.name);
  }
  return names;
}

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

std::string_view aten_name(const Node& node) {
  constexpr std::string_view kSpace = "aten::";
  const auto* call = std::get_if<Call>(&node.work);
  if (call == nullptr || !call->op.starts_with(kSpace)) return {};
  const std::string_view name = std::string_view(call->op).substr(kSpace.size());
  return name.substr(0, name.find('.'));
}

}  // namespace opbridge
