#include "graph/ir/match.h"
#include "graph/ir/narrow.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "graph/ir/rewrite.h"
#include "kernels/base/error.h"

namespace opbridge {
namespace {

using enum DType;

// Up to these counts of multiplications, the generated loop beats a library call. It shares nothing
// between rows, so it keeps up for longer with a single one. benchmarks/thresholds.py shows both.
constexpr std::int64_t kSmallMatmul = std::int64_t{1} << 17;
constexpr std::int64_t kSmallVectorMatmul = std::int64_t{1} << 20;
// On a GPU one thread makes each sum, and the others cannot help it.
constexpr std::int64_t kDeepestOnGpu = 128;
/// Twice this many axes fit in the bits of one word.
constexpr std::size_t kMostAxes = 32;

/// 0 if generated code cannot handle it.
int kind_of(DType dtype) {
  if (dtype == kBool) return kBools;
  if (dtype == kUInt8 || (dtype >= kInt8 && dtype <= kInt64)) return kIntegers;
  if (dtype == kFloat16 || dtype == kBFloat16) return kHalfFloats;
  return dtype == kFloat32 || dtype == kFloat64 ? kWideFloats : 0;
}

/// Bools are below integers, and those below floats.
int category_of(DType dtype) { return std::min<int>(kind_of(dtype), kHalfFloats); }

DType promote(DType a, DType b) {
  if (a > b) std::swap(a, b);
  if (a == kUInt8 && b == kInt8) return kInt16;
  return a == kFloat16 && b == kBFloat16 ? kFloat32 : b;
}

/// Each step returns the reason why the row does not fit, or nothing.
class Matcher {
 public:
  Matcher(const Graph& graph, const Node& node, const OpDef& row)
      : graph_(graph),
        node_(node),
        call_(std::get<Call>(node.work)),
        row_(row),
        result_(computed_value(graph, node)),
        match{&row} {}

  std::string run() {
    if (kind_of(result_.dtype) == 0) return concat("no code for ", name_of(result_.dtype));
    if (product(result_.shape) == 0) return "its result is empty";
    if (row_.shape == OpDef::Shape::kMovement) return rewrite();
    for (const auto step : {&Matcher::check_arguments, &Matcher::find_operands,
                            &Matcher::infer_dtype, &Matcher::infer_shape}) {
      if (std::string reason = (this->*step)(); !reason.empty()) return reason;
    }
    return {};
  }

 private:
  [[nodiscard]] const Value* tensor(std::size_t operand) const {
    const auto* found = match.operands[operand].as<Attribute::Tensor>();
    return found == nullptr ? nullptr : &graph_.values[node_.operands[found->position]];
  }

  std::string rewrite() {
    try {
      TracedCall call(graph_, node_);
      match.compute = result_.dtype;
      match.rewrite = std::make_shared<const Rewrite>(call.complete(row_.rewrite(call)));
      return match.rewrite->space.size() > kMostAxes ? "it has too many axes" : "";
    } catch (const TracedCall::Unfit& unfit) {
      return unfit.what();
    }
  }

  std::string check_arguments() {
    for (const auto& [name, holds] : row_.when) {
      const Attribute* given = call_.find(name);
      if (given == nullptr || !holds(*given))
        return concat("no formula for this value of '", name, "'");
    }
    return {};
  }

  std::string find_operands() {
    for (const OpDef::Operand& operand : row_.operands) {
      const std::string_view name = operand.name;
      const Attribute* given = call_.find(name);
      if (given == nullptr || !(given->number() || given->as<Size>() != nullptr ||
                                given->as<Attribute::Tensor>() != nullptr)) {
        return concat("'", name, "' is neither a tensor nor a real number");
      }
      match.operands.push_back(*given);
      const Value* value = tensor(match.operands.size() - 1);
      if (value == nullptr) continue;
      if (kind_of(value->dtype) == 0) return concat("no code for ", name_of(value->dtype));
      if (product(value->shape) == 0) return "an operand is empty";
    }
    return {};
  }

  /// Tensors with axes outrank those without, which outrank numbers, unless of a higher kind.
  [[nodiscard]] DType promoted() const {
    std::array<std::optional<DType>, 3> ranks;
    for (std::size_t at = 0; at < row_.operands.size(); ++at) {
      if (!row_.operands[at].promotes) continue;
      const Value* value = tensor(at);
      const DType dtype = value != nullptr                           ? value->dtype
                          : match.operands[at].as<bool>() != nullptr ? kBool
                          : match.operands[at].as<Size>() != nullptr ? kInt64
                                                                     : graph_.default_float;
      std::optional<DType>& rank = ranks[value == nullptr ? 2 : value->shape.empty() ? 1 : 0];
      rank = promote(rank.value_or(dtype), dtype);
    }
    std::optional<DType> result;
    for (const std::optional<DType>& rank : ranks) {
      if (rank && (!result || category_of(*rank) > category_of(*result))) result = rank;
    }
    return result.value_or(result_.dtype);
  }

  std::string infer_dtype() {
    DType& compute = match.compute;
    compute = row_.typing == Typing::kResult    ? result_.dtype
              : row_.typing == Typing::kLogical ? kBool
                                                : promoted();
    if (row_.typing == Typing::kFloating && (kind_of(compute) & kFloats) == 0) {
      compute = graph_.default_float;
    }
    if ((kind_of(compute) & row_.kinds) == 0) return concat("no formula for ", name_of(compute));
    if ((row_.typing == Typing::kCompare ? kBool : compute) != result_.dtype) {
      return "its dtype is not the one that the op table gives";
    }
    for (const Attribute& operand : match.operands) {
      if (operand.number() && !can_hold(compute, *operand.number())) {
        return concat("a number is outside the range of ", name_of(compute));
      }
    }
    return {};
  }

  std::string infer_shape() {
    if (row_.shape == OpDef::Shape::kMatmul) {
      if (std::string reason = check_matmul(); !reason.empty()) return reason;
    }
    const std::optional<Sizes> shape =
        row_.shape == OpDef::Shape::kReduction ? reduced_shape() : broadcast_shape();
    return shape == result_.shape ? "" : "its shape is not the one that the op table gives";
  }

  std::optional<Sizes> broadcast_shape() {
    const bool is_given = row_.typing == Typing::kResult || row_.shape == OpDef::Shape::kMatmul;
    Sizes shape = is_given ? result_.shape : Sizes();
    for (std::size_t at = 0; at < row_.operands.size(); ++at) {
      const Value* value = tensor(at);
      if (value == nullptr || is_factor(match, at)) continue;
      if (!broadcast_into(shape, value->shape)) return std::nullopt;
    }
    return shape;
  }

  std::optional<Sizes> reduced_shape() {
    const Sizes& space = tensor(0)->shape;
    const Attribute::List axes = call_.has("dim") ? call_.find("dim")->items() : Attribute::List();
    match.reduced.assign(space.size(), axes.empty());
    for (const Attribute& axis : axes) {
      if (!axis.number()) return std::nullopt;
      const auto at = static_cast<std::int64_t>(*axis.number());
      if (!space.empty()) match.reduced.at(at < 0 ? at + space.size() : at) = true;
    }
    const Attribute* keepdim = call_.find("keepdim");
    Sizes shape;
    for (std::size_t axis = 0; axis < space.size(); ++axis) {
      if (!match.reduced[axis]) {
        shape.push_back(space[axis]);
      } else if (keepdim != nullptr && keepdim->number() == 1) {
        shape.emplace_back(1);
      }
    }
    return shape;
  }

  [[nodiscard]] std::string check_matmul() const {
    if (tensor(0)->dtype != match.compute || tensor(1)->dtype != match.compute ||
        register_type(match.compute) != match.compute) {
      return concat("the library is faster in ", name_of(match.compute));
    }
    Sizes shape = tensor(0)->shape;
    shape.back() = tensor(1)->shape.back();
    if (shape != result_.shape) return "the addend is larger than the product";
    const std::optional<std::int64_t> work =
        (product(result_.shape) * tensor(0)->shape.back()).constant();
    if (!work) return "its size varies, so it goes to the library";
    if (graph_.device.device_type != kDLCPU && tensor(0)->shape.back().typical() > kDeepestOnGpu) {
      return "the library is faster at this depth";
    }
    const bool has_one_row = result_.shape[result_.shape.size() - 2] == 1;
    return *work <= (has_one_row ? kSmallVectorMatmul : kSmallMatmul)
               ? ""
               : "the library is faster at this size";
  }

  const Graph& graph_;
  const Node& node_;
  const Call& call_;
  const OpDef& row_;
  const Value& result_;

 public:
  Match match;
};

}  // namespace

void match_call(const Graph& graph, Node& node) {
  Call& call = std::get<Call>(node.work);
  call.traits = &traits_of(call.op);
  call.match.reset();
  call.reason = "it is not in the op table";
  if (node.results.size() != 1 || narrow_dtype(call)) return;
  const auto is_too_deep = [&](ValueId id) { return graph.values[id].shape.size() > kMostAxes; };
  for (const OpDef* row : rows_for(call.op)) {
    Matcher matcher(graph, node, *row);
    const bool fits =
        !is_too_deep(node.results[0]) && std::ranges::none_of(node.operands, is_too_deep);
    call.reason = fits ? matcher.run() : "it has too many axes";
    if (!call.reason.empty()) continue;
    call.match = std::move(matcher.match);
    return;
  }
}

bool has_code_for(DType dtype) { return kind_of(dtype) != 0; }

DType register_type(DType dtype) {
  if (dtype == kFloat16 || dtype == kBFloat16) return kFloat32;
  return dtype < kInt32 ? kInt32 : dtype;
}

bool can_hold(DType dtype, double number) {
  const auto within = [&](double low, double high) { return low <= number && number <= high; };
  const auto up_to = [&](double most) { return !std::isfinite(number) || within(-most, most); };
  switch (dtype) {
    case kUInt8:
      return within(0, UINT8_MAX);
    case kInt8:
      return within(INT8_MIN, INT8_MAX);
    case kInt16:
      return within(INT16_MIN, INT16_MAX);
    case kInt32:
      return within(INT32_MIN, INT32_MAX);
    case kInt64:
      return within(-0x1p63, 0x1p63);
    case kFloat16:
      return up_to(65504);
    case kBFloat16:
      return up_to(0x1.fep127);
    case kFloat32:
      return up_to(std::numeric_limits<float>::max());
    default:
      return true;
  }
}

bool broadcast_into(Sizes& shape, const Sizes& other) {
  while (shape.size() < other.size()) shape.insert(shape.begin(), 1);
  auto extent = shape.end() - std::ssize(other);
  for (const Size& own : other) {
    if (*extent == 1) *extent = own;
    if (own != *extent++ && own != 1) return false;
  }
  return true;
}

const Value& computed_value(const Graph& graph, const Node& node) {
  return graph
      .values[node.updates.empty() ? node.results[0] : node.operands[node.updates[0].target]];
}

const Sizes& space_of(const Graph& graph, const Node& node) {
  const Match& match = *node.match();
  if (match.rewrite) return match.rewrite->space;
  if (match.row->shape == OpDef::Shape::kReduction) return matched_tensor(graph, node, 0)->shape;
  return computed_value(graph, node).shape;
}

const Value* matched_tensor(const Graph& graph, const Node& node, std::size_t operand) {
  const auto* tensor = node.match()->operands[operand].as<Attribute::Tensor>();
  return tensor == nullptr ? nullptr : &graph.values[node.operands[tensor->position]];
}

bool is_generated(const Node& node) {
  const Match* match = node.match();
  if (match == nullptr || !node.updates.empty()) return false;
  if (match->rewrite) return node.operands.empty();
  return !can_fail(node) && std::ranges::none_of(match->operands, [](const Attribute& operand) {
    return operand.as<Attribute::Tensor>() != nullptr;
  });
}

bool may_divide_by_zero(const Match& match, std::size_t operand) {
  return match.row->operands[operand].is_divisor &&
         match.operands[operand].number().value_or(0) == 0;
}

bool can_fail(const Node& node) {
  const Match& match = *node.match();
  for (std::size_t operand = 0; operand < match.operands.size(); ++operand) {
    if (may_divide_by_zero(match, operand)) return true;
  }
  return match.rewrite && !match.rewrite->index_operands.empty();
}

}  // namespace opbridge
