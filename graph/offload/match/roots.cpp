#include "graph/offload/match/roots.h"

#include <algorithm>

#include "graph/ir/edit.h"
#include "graph/ir/match.h"
#include "graph/offload/match/activations.h"
#include "kernels/base/error.h"

namespace opbridge {
namespace {

using Numbers = std::vector<double>;

/// Empty unless it is a constant number, or a list of them.
std::optional<Numbers> numbers_of(const Attribute& attribute) {
  const auto* items = attribute.as<Attribute::List>();
  Numbers numbers;
  for (const Attribute& item : items != nullptr ? *items : Attribute::List{attribute}) {
    if (!item.number()) return std::nullopt;
    numbers.push_back(*item.number());
  }
  return numbers;
}

/// Each method for an op returns false if the call is a case that it does not describe.
class RootReader {
 public:
  RootReader(const Graph& graph, const Node& node)
      : graph_(graph), node_(node), call_(std::get<Call>(node.work)) {}

  bool read() {
    const std::string_view op = aten_name(node_);
    if (op == "convolution") return convolution();
    if (call_.op == "aten::mm" || call_.op == "aten::addmm") return dense();
    if (call_.op == "aten::bmm") return matrices("batch_matmul", "self");
    if (op == "max_pool2d" || op == "max_pool2d_with_indices") return max_pool();
    if (op == "_scaled_dot_product_flash_attention_for_cpu") return attention();
    return any_op();
  }

  Composite root;

 private:
  [[nodiscard]] const Value* tensor(std::string_view argument) const {
    const Attribute* given = call_.find(argument);
    const auto* found = given == nullptr ? nullptr : given->as<Attribute::Tensor>();
    return found == nullptr || found->written ? nullptr
                                              : &graph_.values[node_.operands[found->position]];
  }

  [[nodiscard]] bool is_absent(std::string_view argument) const {
    const Attribute* given = call_.find(argument);
    return given == nullptr || given->as<std::monostate>() != nullptr;
  }

  [[nodiscard]] bool is_absent_or(std::string_view argument, double number) const {
    return is_absent(argument) || call_.find(argument)->number() == number;
  }

  bool operand(std::string role, std::string_view argument) {
    const Value* value = tensor(argument);
    if (value != nullptr) root.add(graph_, std::move(role), *value);
    return value != nullptr;
  }

  /// One number stands for `count` of them, and none for `absent`.
  bool attribute(const std::string& name, std::string_view argument, std::size_t count,
                 const Numbers& absent = {}) {
    std::optional<Numbers> numbers =
        is_absent(argument) ? Numbers() : numbers_of(*call_.find(argument));
    if (!numbers) return false;
    if (numbers->empty()) numbers = absent;
    if (numbers->size() == 1) numbers = Numbers(count, numbers->front());
    return (root.attributes[name] = *numbers).size() == count;
  }

  bool convolution() {
    if (!operand("data", "input") || !operand("weight", "weight")) return false;
    const std::size_t axes = tensor("input")->shape.size() - 2;
    root.name = concat("conv", axes, operand("bias", "bias") ? "d_bias" : "d");
    return is_absent_or("transposed", 0) && attribute("strides", "stride", axes) &&
           attribute("padding", "padding", axes) && attribute("dilation", "dilation", axes) &&
           attribute("groups", "groups", 1);
  }

  bool matrices(std::string name, std::string_view left) {
    root.name = std::move(name);
    if (!operand("data", left) || tensor("mat2") == nullptr) return false;
    root.add(graph_, "weight", transposed(*tensor("mat2")));
    return true;
  }

  bool dense() {
    if (call_.op == "aten::mm") return matrices("dense", "self");
    const Value* addend = tensor("self");
    const Sizes& shape = graph_.values[node_.results[0]].shape;
    if (!matrices("dense_bias", "mat1") || !is_absent_or("alpha", 1) || !is_absent_or("beta", 1) ||
        addend == nullptr || addend->shape.empty() || addend->shape.back() != shape[1]) {
      return false;
    }
    // Tracing lets an addend enlarge the product, which ATen will refuse.
    if (shape != Sizes{tensor("mat1")->shape[0], tensor("mat2")->shape[1]}) return false;
    if (addend->shape.size() == 2 && addend->shape[0] != 1 && addend->strides[0] != 0) {
      root.name = "dense_add";
      return addend->shape[0] == shape[0] && operand("residual", "self");
    }
    root.add(graph_, "bias",
             {addend->dtype, {shape[1]}, {addend->strides.back()}, addend->base, addend->offset});
    return true;
  }

  bool max_pool() {
    root.name = "max_pool2d";
    return operand("data", "self") && tensor("self")->shape.size() == 4 &&
           attribute("pool_size", "kernel_size", 2) &&
           attribute("strides", "stride", 2, root.attributes["pool_size"]) &&
           attribute("padding", "padding", 2, {0}) && attribute("dilation", "dilation", 2, {1}) &&
           attribute("ceil_mode", "ceil_mode", 1, {0});
  }

  bool attention() {
    root.name = "attention";
    return operand("query", "query") && operand("key", "key") && operand("value", "value") &&
           (is_absent("attn_mask") || operand("mask", "attn_mask")) &&
           is_absent_or("dropout_p", 0) && attribute("is_causal", "is_causal", 1, {0}) &&
           (is_absent("scale") || attribute("scale", "scale", 1));
  }

  bool any_op() {
    root.name = call_.op;
    return std::ranges::all_of(call_.arguments, [&](const auto& argument) {
      const auto& [name, given] = argument;
      if (is_absent(name) || operand(name, name)) return true;
      const std::optional<Numbers> numbers = numbers_of(given);
      if (numbers) root.attributes[name] = *numbers;
      return numbers.has_value();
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
  Composite& root = reader.root;
  root.device = graph.device;
  const Value* data = root.find("data");
  root.data_is_saved = data != nullptr && uses.is_output(data->base);
  for (std::size_t at = 0; at < node.results.size(); ++at) {
    if (at != 0 && uses.count(node.results[at]) == 0) continue;
    if (call->picks[at] != root.results.size()) return std::nullopt;
    root.results.push_back(graph.values[node.results[at]]);
  }
  return std::move(root);
}

bool is_layer(const Composite& root) {
  return root.name.starts_with("conv") || root.name.starts_with("dense");
}

bool has_own_weights(const Composite& root, const Uses& uses) {
  return is_layer(root) && root.is_cpu_float32() && !root.position("weight") &&
         !root.position("bias") && !root.position("residual") &&
         uses.count(root.find("weight")->base) == 1;
}

std::optional<Value> per_channel(const Graph& graph, const Node& node, std::size_t operand,
                                 const Value& view, const Value& layer) {
  const Value* given = matched_tensor(graph, node, operand);
  if (given == nullptr) return std::nullopt;
  Value vector{given->dtype, {layer.shape[1]}, {0}, given->base, given->offset};
  const Sizes strides = operand_strides(graph, node, operand);
  for (std::size_t axis = 0; axis < strides.size(); ++axis) {
    if (strides[axis] == 0) continue;
    if (view.shape[axis] != layer.shape[1] || view.strides[axis] != layer.strides[1])
      return std::nullopt;
    vector.strides[0] = strides[axis];
  }
  return vector;
}

const Value* matched_tensor(const Graph& graph, const Node& node, std::size_t operand) {
  const auto* tensor = node.match()->operands[operand].as<Attribute::Tensor>();
  return tensor == nullptr ? nullptr : &graph.values[node.operands[tensor->position]];
}

}  // namespace opbridge
