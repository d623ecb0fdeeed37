#include "graph/offload/match/roots.h"

#include <algorithm>

#include "graph/ir/edit.h"
#include "graph/ir/match.h"
#include "graph/ir/narrow.h"

namespace opbridge {
namespace {

/// Empty unless it is a constant number, or a list of them.
std::optional<std::vector<std::int64_t>> integers_of(const Attribute& attribute) {
  std::vector<std::int64_t> integers;
  for (const Attribute& item : attribute.items()) {
    if (!item.number()) return std::nullopt;
    integers.push_back(item.as<double>() != nullptr ? 0
                                                    : static_cast<std::int64_t>(*item.number()));
  }
  return integers;
}

/// Each method for an op returns false if the call is a case that it does not describe.
class RootReader {
 public:
  RootReader(const Graph& graph, const Node& node)
      : graph_(graph), node_(node), call_(std::get<Call>(node.work)) {}

  bool read() {
    switch (call_.traits->root) {
      case OpTraits::Root::kConvolution:
        return convolution(composite.root.emplace<Convolution>());
      case OpTraits::Root::kDense:
        composite.root = Dense{};
        return is_absent("mat1") ? matrices("self") : matrices("mat1") && addend();
      case OpTraits::Root::kBatchMatmul:
        composite.root = BatchMatmul{};
        return matrices("self");
      case OpTraits::Root::kMaxPool:
        return max_pool(composite.root.emplace<MaxPool>());
      case OpTraits::Root::kAttention:
        return attention(composite.root.emplace<Attention>());
      case OpTraits::Root::kAttentionBackward:
        return attention(composite.root.emplace<AttentionBackward>().forward) &&
               operand(Role::kOutput, "out") && operand(Role::kLogSumExp, "logsumexp") &&
               operand(Role::kGradient, "grad_out");
      default:
        return other_op();
    }
  }

  /// Follows `read`.
  void read_precision() {
    if (graph_.device.device_type != kDLCPU || composite.is<MaxPool>() || composite.is<OtherOp>())
      return;
    if (composite.operands[0].value.dtype == DType::kBFloat16)
      composite.precision = DType::kBFloat16;
    composite.precision = narrow_dtype(call_).value_or(composite.precision);
    operand(Role::kScale, kScalesArgument);
  }

  Composite composite;

 private:
  using Integers = std::vector<std::int64_t>;

  [[nodiscard]] const Value* tensor(std::string_view argument) const {
    const Attribute::Tensor* found = call_.tensor(argument);
    return found == nullptr || found->whole ? nullptr
                                            : &graph_.values[node_.operands[found->position]];
  }

  [[nodiscard]] bool is_absent(std::string_view argument) const { return !call_.has(argument); }

  [[nodiscard]] bool is_absent_or(std::string_view argument, double number) const {
    return is_absent(argument) || call_.find(argument)->number() == number;
  }

  bool operand(Role role, std::string_view argument) {
    const Value* value = tensor(argument);
    if (value != nullptr) composite.add(graph_, role, *value);
    return value != nullptr;
  }

  /// One number stands for `count` of them, and none for `absent`.
  bool integers(Integers& list, std::string_view argument, std::size_t count,
                const Integers& absent = {}) const {
    const std::optional<Integers> given =
        is_absent(argument) ? Integers() : integers_of(*call_.find(argument));
    if (!given) return false;
    list = given->empty() ? absent : *given;
    if (list.size() == 1) list = Integers(count, list.front());
    return list.size() == count;
  }

  bool convolution(Convolution& root) {
    if (!operand(Role::kData, "input") || !operand(Role::kWeight, "weight")) return false;
    const std::size_t axes = tensor("input")->shape.size() - 2;
    operand(Role::kBias, "bias");
    Integers groups;
    if (!integers(groups, "groups", 1)) return false;
    root.groups = groups[0];
    return is_absent_or("transposed", 0) && integers(root.strides, "stride", axes) &&
           integers(root.padding, "padding", axes) && integers(root.dilation, "dilation", axes);
  }

  bool matrices(std::string_view left) {
    if (!operand(Role::kData, left) || tensor("mat2") == nullptr) return false;
    composite.add(graph_, Role::kWeight, transposed(*tensor("mat2")));
    return true;
  }

  bool addend() {
    const Value* given = tensor("self");
    const Sizes& shape = graph_.values[node_.results[0]].shape;
    if (!is_absent_or("alpha", 1) || !is_absent_or("beta", 1) || given == nullptr ||
        given->shape.empty() || given->shape.back() != shape[1]) {
      return false;
    }
    // Tracing lets an addend enlarge the product, which ATen will refuse.
    if (shape != Sizes{tensor("mat1")->shape[0], tensor("mat2")->shape[1]}) return false;
    if (given->shape.size() == 2 && given->shape[0] != 1 && given->strides[0] != 0) {
      return given->shape[0] == shape[0] && operand(Role::kResidual, "self");
    }
    composite.add(graph_, Role::kBias,
                  {given->dtype, {shape[1]}, {given->strides.back()}, given->base, given->offset});
    return true;
  }

  bool max_pool(MaxPool& root) {
    root.ceil_mode = !is_absent_or("ceil_mode", 0);
    return operand(Role::kData, "self") && tensor("self")->shape.size() == 4 &&
           integers(root.size, "kernel_size", 2) &&
           integers(root.strides, "stride", 2, root.size) &&
           integers(root.padding, "padding", 2, {0}) && integers(root.dilation, "dilation", 2, {1});
  }

  bool attention(Attention& root) {
    root.is_causal = !is_absent_or("is_causal", 0);
    if (!is_absent("scale")) root.scale = call_.find("scale")->number();
    return operand(Role::kQuery, "query") && operand(Role::kKey, "key") &&
           operand(Role::kValue, "value") &&
           (is_absent("attn_mask") || operand(Role::kMask, "attn_mask")) &&
           is_absent_or("dropout_p", 0) && (is_absent("scale") || root.scale);
  }

  bool other_op() {
    composite.root = OtherOp{call_};
    for (const ValueId id : node_.operands)
      composite.add(graph_, Role::kArgument, graph_.values[id]);
    return std::ranges::all_of(call_.arguments, [&](const auto& argument) {
      const auto& [name, given] = argument;
      return is_absent(name) || tensor(name) != nullptr || integers_of(given).has_value();
    });
  }

  const Graph& graph_;
  const Node& node_;
  const Call& call_;
};

}  // namespace

std::optional<Composite> find_root(const Graph& graph, const Uses& uses, const Node& node) {
  const auto* call = std::get_if<Call>(&node.work);
  const auto is_empty = [&](ValueId id) { return product(graph.values[id].shape) == 0; };
  if (call == nullptr || !call->pure || node.results.empty() ||
      std::ranges::any_of(node.operands, is_empty)) {
    return std::nullopt;
  }
  RootReader reader(graph, node);
  if (!reader.read()) return std::nullopt;
  reader.read_precision();
  Composite& root = reader.composite;
  root.device = graph.device;
  const Value* data = root.find(Role::kData);
  root.data_is_saved = data != nullptr && uses.is_output(data->base);
  for (std::size_t at = 0; at < node.results.size(); ++at) {
    if (at != 0 && uses.count(node.results[at]) == 0) continue;
    if (call->picks[at] != root.results.size()) return std::nullopt;
    root.results.push_back(graph.values[node.results[at]]);
  }
  return std::move(root);
}

bool is_layer(const Composite& root) { return root.is<Convolution>() || root.is<Dense>(); }

bool has_own_weights(const Composite& root, const Uses& uses) {
  const Value* bias = root.find(Role::kBias);
  const bool is_narrow = root.precision != DType::kFloat32 &&
                         root.results[0].dtype == DType::kFloat32 &&
                         (bias == nullptr || bias->dtype == DType::kFloat32);
  return is_layer(root) && (root.is_cpu_float32() || is_narrow) && !root.position(Role::kWeight) &&
         !root.position(Role::kBias) && !root.position(Role::kResidual) &&
         uses.count(root.find(Role::kWeight)->base) == 1;
}

std::optional<Value> per_channel(const Graph& graph, const Node& node, std::size_t operand,
                                 const Value& view, const Value& layer) {
  const Value* given = matched_tensor(graph, node, operand);
  if (given == nullptr) return std::nullopt;
  Value vector{given->dtype, {layer.shape[1]}, {0}, given->base, given->offset};
  if (given->shape.size() > view.shape.size()) return std::nullopt;
  for (std::size_t back = 1; back <= given->shape.size(); ++back) {
    if (given->shape.end()[-back] == 1 || given->strides.end()[-back] == 0) continue;
    if (view.shape.end()[-back] != layer.shape[1] || view.strides.end()[-back] != layer.strides[1])
      return std::nullopt;
    vector.strides[0] = given->strides.end()[-back];
  }
  return vector;
}

}  // namespace opbridge
