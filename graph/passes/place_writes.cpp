#include "graph/passes/place_writes.h"

#include <algorithm>
#include <limits>
#include <unordered_map>
#include <utility>

#include "graph/ir/edit.h"
#include "graph/passes/lower.h"

namespace opbridge {
namespace {

class WritePlacer {
 public:
  WritePlacer(Graph& graph, bool lowers) : graph_(graph), lowers_(lowers) {}

  void run() {
    for (std::size_t at = 0; at < graph_.nodes.size(); ++at) {
      const Node& node = graph_.nodes[at];
      for (const ValueId id : node.results) made_[id] = at;
      for (const ValueId id : node.operands) last_use_[graph_.values[id].base] = at;
    }
    for (const ValueId id : graph_.outputs) last_use_[graph_.values[id].base] = kForEver;
    find_destinations();
    for (Node& node : std::exchange(graph_.nodes, {})) {
      place_updates(node);
      append(std::move(node));
      ++step_;
    }
    for (std::size_t at = 0; at < graph_.writes.size(); ++at) finish_write(at);
  }

 private:
  static constexpr std::size_t kForEver = std::numeric_limits<std::size_t>::max();

  [[nodiscard]] ValueId argument_of(std::size_t write) const {
    return graph_.arguments[graph_.writes[write]].value;
  }
  ValueId& new_value_of(std::size_t write) {
    return graph_.outputs[graph_.results().size() + write];
  }

  /// Whether `result` can be what is in the memory of `whole`, with a part of it changed.
  [[nodiscard]] bool continues(ValueId whole, ValueId result) const {
    return is_whole(graph_, graph_.values[whole]) &&
           are_alike(graph_.values[result], graph_.values[whole]);
  }

  /// Follows each argument's new value back through the updates that made it.
  void find_destinations() {
    for (std::size_t at = 0; at < graph_.writes.size(); ++at) {
      const Value& value = graph_.values[new_value_of(at)];
      if (are_alike(value, graph_.values[argument_of(at)]))
        destinations_[value.base] = argument_of(at);
    }
    for (std::size_t at = graph_.nodes.size(); at-- != 0;) {
      const Node& node = graph_.nodes[at];
      for (const Update& update : node.updates) {
        const ValueId whole = node.operands[update.whole];
        const ValueId base = graph_.values[whole].base;
        const auto destination = destinations_.find(node.results[update.result]);
        if (destination == destinations_.end() || !made_.contains(base) || last_use_[base] != at ||
            !continues(whole, destination->first)) {
          continue;
        }
        destinations_.try_emplace(base, destination->second);
      }
    }
  }

  /// Whether nothing in that memory is read after the node at hand.
  [[nodiscard]] bool is_free_after(ValueId home) const {
    const auto last = last_use_.find(home);
    return last == last_use_.end() || last->second <= step_;
  }

  void settle(ValueId id, ValueId home) {
    graph_.values[id].home = home;
    // An unread result still keeps the node's other results out.
    last_use_[home] = last_use_.contains(id) ? last_use_[id] : step_ + 1;
  }

  /// Copies come first, since a node may then read no more of some memory than one update does.
  void place_updates(Node& node) {
    for (const Update& update : node.updates) {
      if (!continues(node.operands[update.whole], node.results[update.result]))
        copy_whole(node, update);
    }
    for (const Update& update : node.updates) {
      const ValueId result = node.results[update.result];
      if (graph_.values[result].home) continue;
      if (!can_take_over(node, update)) copy_whole(node, update);
      settle(result, graph_.home_of(node.operands[update.whole]));
    }
  }

  [[nodiscard]] bool can_take_over(const Node& node, const Update& update) const {
    const ValueId home = graph_.home_of(node.operands[update.whole]);
    for (std::size_t at = 0; at < node.operands.size(); ++at) {
      const auto is_own = [&](const Update& each) {
        return each.result == update.result && (each.whole == at || each.target == at);
      };
      if (graph_.home_of(node.operands[at]) == home && std::ranges::none_of(node.updates, is_own))
        return false;
    }
    const auto destination = destinations_.find(node.results[update.result]);
    const bool is_writable =
        made_.contains(home) || (destination != destinations_.end() && destination->second == home);
    return is_writable && is_free_after(home);
  }

  /// Makes the node update a copy, which has the layout of its result.
  void copy_whole(Node& node, const Update& update) {
    const Value result = graph_.values[node.results[update.result]];
    const ValueId copy = graph_.add(result.dtype, result.shape, result.strides);
    Node copying = make_copy(graph_, node.name, node.operands[update.whole], copy);
    for (const Update& each : node.updates) {
      if (each.result != update.result || each.target == each.whole) continue;
      Value part = changed_part(graph_, node, each);
      part.base = copy;
      node.operands[each.target] = add_view(graph_, std::move(part));
    }
    node.operands[update.whole] = copy;
    made_[copy] = step_;
    graph_.nodes.push_back(lowered(std::move(copying)));
  }

  [[nodiscard]] Node lowered(Node node) const {
    return lowers_ && node.match() != nullptr ? lower_alone(graph_, node) : std::move(node);
  }

  /// A kernel stores a result straight into the argument that it is bound for, if it can.
  void append(Node node) {
    for (std::size_t at = 0; at < node.results.size(); ++at) {
      const ValueId id = node.results[at];
      const auto destination = destinations_.find(id);
      if (destination == destinations_.end() || graph_.values[id].home) continue;
      const ValueId argument = destination->second;
      if (is_free_after(argument) && may_overwrite(graph_, node, at, argument))
        settle(id, argument);
    }
    graph_.nodes.push_back(std::move(node));
  }

  void finish_write(std::size_t write) {
    const ValueId argument = argument_of(write);
    if (graph_.home_of(new_value_of(write)) == argument) return;
    const Value old = graph_.values[argument];
    const ValueId result = graph_.add(old.dtype, old.shape, old.strides);
    graph_.values[result].home = argument;
    const ValueId from = std::exchange(new_value_of(write), result);
    graph_.nodes.push_back(
        lowered(make_assignment(graph_, "write", from, argument, argument, result)));
  }

  Graph& graph_;
  bool lowers_;
  /// The position, before this pass, of the node at hand.
  std::size_t step_ = 0;
  /// By base: the node that makes it, and the last that reads anything in its memory.
  std::unordered_map<ValueId, std::size_t> made_;
  std::unordered_map<ValueId, std::size_t> last_use_;
  /// By base: the argument whose new value it is, or becomes through updates.
  std::unordered_map<ValueId, ValueId> destinations_;
};

}  // namespace

Graph place_writes(Graph graph, bool lowers) {
  const auto updates = [](const Node& node) { return !node.updates.empty(); };
  if (!graph.writes.empty() || std::ranges::any_of(graph.nodes, updates))
    WritePlacer(graph, lowers).run();
  return graph;
}

bool may_overwrite(const Graph& graph, const Node& node, std::size_t result, ValueId home) {
  const auto* fused = std::get_if<Fused>(&node.work);
  const auto is_updated = [&](const Update& update) {
    return graph.home_of(node.operands[update.whole]) == home;
  };
  if (fused == nullptr || std::ranges::any_of(node.updates, is_updated)) return false;
  const Fused::Store& store = fused->stores[result];
  const bool is_once_a_point =
      !store.block_stride && std::ranges::count(store.access.index.strides, 0) == 0;
  for (const Fused::Term& term : fused->terms) {
    for (const Fused::Access& access : term.accesses) {
      const ValueId id = node.operands[access.tensor];
      if (graph.home_of(id) != home) continue;
      if (!is_once_a_point || term.kind != Fused::Term::Kind::kLoad ||
          graph.values[id].offset != 0 || access.index != store.access.index ||
          size_of(graph.values[id].dtype) != size_of(graph.values[node.results[result]].dtype)) {
        return false;
      }
    }
  }
  return true;
}

}  // namespace opbridge
