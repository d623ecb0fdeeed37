#include "graph/passes/group_heads.h"

#include "graph/ir/edit.h"
#include "graph/ir/match.h"
#include "graph/ir/uses.h"

namespace opbridge {
namespace {

/// The [batch, head, row, column] tensor of which `heads` has each head several times in a row.
std::optional<Value> distinct_heads(const Graph& graph, const Uses& uses, const Value& heads) {
  const std::optional<std::size_t> from = uses.producer(heads.base);
  const Match* match = from ? graph.nodes[*from].match() : nullptr;
  const Value* source =
      match != nullptr && match->is_copy() ? matched_tensor(graph, graph.nodes[*from], 0) : nullptr;
  const Value& copy = graph.values[heads.base];
  if (source == nullptr || source->shape != copy.shape || copy.shape.size() != 5 ||
      source->dtype != heads.dtype || copy.dtype != heads.dtype || source->strides[2] != 0 ||
      source->strides[4] != 1) {
    return std::nullopt;
  }
  const Sizes& shape = copy.shape;
  const Sizes merged{shape[0], shape[1] * shape[2], shape[3], shape[4]};
  if (heads.offset != 0 || heads.shape != merged ||
      !has_strides(heads, contiguous_strides(merged)) ||
      !has_strides(copy, contiguous_strides(shape))) {
    return std::nullopt;
  }
  Value distinct = *source;
  distinct.shape.erase(distinct.shape.begin() + 2);
  distinct.strides.erase(distinct.strides.begin() + 2);
  return distinct;
}

ValueId* operand_named(Node& node, const Call& call, std::string_view name) {
  const Attribute::Tensor* tensor = call.tensor(name);
  return tensor == nullptr ? nullptr : &node.operands[tensor->position];
}

}  // namespace

Graph group_heads(Graph graph) {
  const Uses uses(graph);
  for (Node& node : graph.nodes) {
    const auto* call = std::get_if<Call>(&node.work);
    if (call == nullptr || call->traits->root != OpTraits::Root::kAttention) continue;
    ValueId* const key = operand_named(node, *call, "key");
    ValueId* const value = operand_named(node, *call, "value");
    if (key == nullptr || value == nullptr) continue;
    const std::optional<Value> keys = distinct_heads(graph, uses, graph.values[*key]);
    const std::optional<Value> values = distinct_heads(graph, uses, graph.values[*value]);
    if (!keys || !values || keys->shape != values->shape) continue;
    *key = add_view(graph, *keys);
    *value = add_view(graph, *values);
  }
  return graph;
}

}  // namespace opbridge
