#include "graph/passes/keep_gaps.h"

#include <algorithm>
#include <unordered_map>

#include "graph/ir/edit.h"
#include "graph/ir/uses.h"
#include "graph/ir/views.h"

namespace opbridge {
namespace {

/// Some of ATen's ops rely on the strides that they were traced with.
bool takes_gaps(const Node& reader, const Value& operand) {
  const auto* call = std::get_if<Call>(&reader.work);
  if (call == nullptr) return false;
  const OpTraits& traits = *call->traits;
  return reader.match() != nullptr || !traits.in_place.empty() ||
         traits.root == OpTraits::Root::kBatchMatmul || traits.root == OpTraits::Root::kDense ||
         (traits.root == OpTraits::Root::kAttention && operand.strides.back() == 1);
}

/// The same elements, if the base had the strides of `laid_out`.
std::optional<Value> follow(Value view, const Value& base, const Value& laid_out) {
  const std::optional<Placement> place = Placement::of(view, base);
  if (!place) return std::nullopt;
  Point point;
  while (point.size() < view.shape.size()) point.push_back(Index::along(point.size()));
  Index address = address_of(laid_out, place->in_base(point));
  address.strides.resize(point.size());
  for (std::size_t axis = 0; axis < point.size(); ++axis) {
    if (view.shape[axis] != 1) view.strides[axis] = address.strides[axis];
  }
  view.offset = address.offset;
  return view;
}

/// Changes nothing unless all the views and readers of `id` can follow.
void lay_out(Graph& graph, const Uses& uses, ValueId id, const std::vector<ValueId>& views,
             const Value& like) {
  const Value base = graph.values[id];
  std::unordered_map<ValueId, Value> moved;
  for (const ValueId view : views) {
    const std::optional<Value> followed = follow(graph.values[view], base, like);
    if (!followed) return;
    moved[view] = *followed;
  }
  for (const std::size_t at : uses.readers(id)) {
    const Node& reader = graph.nodes[at];
    const auto suits = [&](ValueId operand) {
      return !moved.contains(operand) || takes_gaps(reader, moved[operand]);
    };
    if (!std::ranges::all_of(reader.operands, suits)) return;
  }
  for (auto& [view, value] : moved) graph.values[view] = std::move(value);
}

}  // namespace

Graph keep_gaps(Graph graph) {
  const auto has_gaps = [&](std::size_t at) {
    return !dense_order(graph.values[graph.arguments[at].value]);
  };
  if (std::ranges::none_of(graph.writes, has_gaps)) return graph;
  const Uses uses(graph);
  std::vector<std::vector<ValueId>> views(graph.values.size());
  for (ValueId id = 0; id < graph.values.size(); ++id) views[graph.values[id].base].push_back(id);
  for (const Node& node : graph.nodes) {
    const auto* call = std::get_if<Call>(&node.work);
    const Attribute::Tensor* self = call == nullptr ? nullptr : call->tensor("self");
    if (self == nullptr || call->traits->in_place.empty() || node.results.size() != 1) continue;
    const Value old = graph.values[node.operands[self->position]];
    const bool is_state = uses.producer(old.base) || graph.is_written(old.base);
    if (is_state && !dense_order(old) && is_whole(graph, old) &&
        old.shape == graph.values[node.results[0]].shape &&
        std::ranges::count(old.strides, 0) == 0) {
      lay_out(graph, uses, node.results[0], views[node.results[0]], old);
    }
  }
  return graph;
}

}  // namespace opbridge
