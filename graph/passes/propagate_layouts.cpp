#include "graph/passes/propagate_layouts.h"

#include <algorithm>
#include <unordered_map>

#include "graph/ir/edit.h"
#include "graph/ir/rewrite.h"
#include "graph/ir/uses.h"
#include "graph/ir/views.h"

namespace opbridge {
namespace {

bool is_channels_last(const Value& value) {
  return value.shape.size() > 2 && has_strides(value, channels_last_strides(value.shape));
}

class LayoutPropagator {
 public:
  explicit LayoutPropagator(Graph& graph) : graph_(graph), uses_(graph) {}

  void run() {
    for (Node& node : std::exchange(graph_.nodes, {})) {
      if (const auto* work = std::get_if<Offloaded>(&node.work)) {
        place_offloaded(node, *work);
      } else if (std::ranges::any_of(node.operands, [&](ValueId id) { return has_moved(id); })) {
        place_call(node);
      }
      graph_.nodes.push_back(std::move(node));
    }
    for (const ValueId id : graph_.outputs) restore(id);
  }

 private:
  /// A value that is computed in another layout than it was traced in.
  struct Moved {
    ValueId twin;
    bool is_restored = false;
  };

  [[nodiscard]] bool has_moved(ValueId id) const { return moved_.contains(graph_.values[id].base); }

  void place_offloaded(Node& node, const Offloaded& work) {
    for (std::size_t at = 0; at < node.operands.size(); ++at) {
      ValueId& id = node.operands[at];
      id = work.takes_channels_last[at] ? in_channels_last(id) : restore(id);
    }
    for (ValueId& id : node.results) {
      if (work.gives_channels_last) move(id, channels_last_strides(graph_.values[id].shape));
    }
  }

  [[nodiscard]] bool keeps_channels_last(const Node& node) const {
    const Match* match = node.match();
    if (match == nullptr) return std::get<Call>(node.work).traits->keeps_channels_last;
    // A scatter's result must keep its layout if it is to be made in place.
    return match->rewrite && !match->rewrite->window && !uses_.is_output(node.results[0]) &&
           graph_.values[node.results[0]].shape.size() == 4;
  }

  void place_call(Node& node) {
    const Match* match = node.match();
    const bool keeps = keeps_channels_last(node);
    // Random numbers are drawn in the order of memory, so such a call needs its traced strides.
    const bool is_pure = std::get<Call>(node.work).pure;
    std::vector<Value> followed;
    for (ValueId& id : node.operands) {
      const std::optional<Value> view = follow(id);
      if (view && (match != nullptr || keeps ||
                   (is_pure && has_strides(*view, contiguous_strides(view->shape))))) {
        followed.push_back(*view);
        id = add_view(graph_, *view);
      } else {
        restore(id);
      }
    }
    if (keeps && std::ranges::any_of(followed, is_channels_last) && followed[0].shape.size() == 4) {
      for (ValueId& id : node.results) move(id, channels_last_strides(graph_.values[id].shape));
    }
    // A pointwise op can write an output in the caller's layout at once.
    if (match == nullptr || !match->is_pointwise() || uses_.is_output(node.results[0])) {
      return;
    }
    for (const Value& view : followed) {
      const std::optional<std::vector<std::int64_t>> order = dense_order(view);
      if (!order || view.shape != graph_.values[node.results[0]].shape) continue;
      move(node.results[0], strides_in_order(view.shape, *order));
      break;
    }
  }

  /// Makes a node compute `result` with other strides.
  void move(ValueId& result, const Sizes& strides) {
    const Value value = graph_.values[result];
    if (has_strides(value, strides)) return;
    result = graph_.add(value.dtype, value.shape, strides);
    moved_.emplace(value.base, Moved{result});
  }

  /// The same elements, as a view of the twin.
  [[nodiscard]] std::optional<Value> follow(ValueId id) const {
    const Value& view = graph_.values[id];
    const auto found = moved_.find(view.base);
    if (found == moved_.end()) return std::nullopt;
    const ValueId twin = found->second.twin;
    std::optional<Sizes> strides = restride(view, graph_.base_of(id), graph_.values[twin].strides);
    if (!strides) return std::nullopt;
    return Value{view.dtype, view.shape, std::move(*strides), twin};
  }

  /// Makes sure that a value exists as it was traced.
  ValueId restore(ValueId id) {
    const auto found = moved_.find(graph_.values[id].base);
    if (found != moved_.end() && !std::exchange(found->second.is_restored, true)) {
      transform(found->second.twin, found->first);
    }
    return id;
  }

  ValueId in_channels_last(ValueId id) {
    const std::optional<Value> followed = follow(id);
    id = followed ? add_view(graph_, *followed) : restore(id);
    const Value value = graph_.values[id];
    const Sizes strides = channels_last_strides(value.shape);
    if (is_channels_last(value)) {
      // Libraries tell the layout from the strides of unit axes too.
      return add_view(graph_, {value.dtype, value.shape, strides, value.base, value.offset});
    }
    const auto [copy, is_new] = copies_.try_emplace(ViewKey(value));
    if (is_new) transform(id, copy->second = graph_.add(value.dtype, value.shape, strides));
    return copy->second;
  }

  void transform(ValueId from, ValueId to) {
    // Where no code is generated, the format saves ATen a second copy.
    const Value& target = graph_.values[to];
    const bool is_image = target.shape.size() == 4 && is_channels_last(target);
    const Attribute format{
        Attribute::Named{"memory_format", is_image ? "channels_last" : "contiguous_format"}};
    graph_.nodes.push_back(make_call(graph_, std::string(kLayoutTransform), "aten::clone",
                                     {{"self", from}}, {{"memory_format", format}}, to));
  }

  Graph& graph_;
  Uses uses_;
  /// By the traced value.
  std::unordered_map<ValueId, Moved> moved_;
  std::unordered_map<ViewKey, ValueId, ViewKey::Hash> copies_;
};

}  // namespace

Graph propagate_layouts(Graph graph) {
  LayoutPropagator(graph).run();
  return graph;
}

}  // namespace opbridge
