#include "graph/passes/find_updates.h"

#include <algorithm>
#include <map>
#include <utility>

#include "graph/ir/edit.h"
#include "graph/ir/match.h"
#include "graph/ir/rewrite.h"
#include "graph/ir/uses.h"
#include "kernels/base/error.h"

namespace opbridge {
namespace {

/// Takes a result out of those that the call returns.
std::optional<ValueId> take_result(Node& node, Call& call, std::size_t pick) {
  const auto at = std::ranges::find(call.picks, pick) - call.picks.begin();
  if (at == std::ssize(call.picks)) return std::nullopt;
  const ValueId id = node.results[at];
  call.picks.erase(call.picks.begin() + at);
  node.results.erase(node.results.begin() + at);
  return id;
}

/// For an op that writes arguments by its schema. Their new values become its last results.
void declare_writes(Graph& graph, Node& node, Call& call, std::size_t returned) {
  std::map<std::size_t, std::size_t> wholes;
  for (const auto& [name, attribute] : call.arguments) {
    const auto* tensor = attribute.as<Attribute::Tensor>();
    if (tensor != nullptr && tensor->whole) wholes[tensor->position] = *tensor->whole;
  }
  std::map<std::size_t, std::optional<ValueId>> values;
  for (const auto& [target, whole] : wholes) {
    const std::optional<ValueId> id = take_result(node, call, returned++);
    if (!values[whole]) values[whole] = id;
  }
  for (const auto& [whole, id] : values) {
    for (const auto& [target, its_whole] : wholes) {
      if (its_whole == whole) node.updates.push_back({target, whole, node.results.size()});
    }
    node.results.push_back(id ? *id : add_dense_like(graph, node.operands[whole]));
  }
  for (const Update& update : node.updates) {
    const Value& whole = graph.values[node.operands[update.whole]];
    const Value& result = graph.values[node.results[update.result]];
    if (update.target == update.whole ? result.shape == whole.shape : are_alike(result, whole))
      continue;
    refuse(graph.name, ": what ", node.name, " writes does not fit its result. Compile it again.");
  }
}

/// For an op such as `index_put`, which has a twin that works in place.
void use_twin(const Graph& graph, Node& node, Call& call) {
  const auto self =
      std::ranges::find(call.arguments, "self", &std::pair<std::string, Attribute>::first);
  auto* tensor =
      self == call.arguments.end() ? nullptr : std::get_if<Attribute::Tensor>(&self->second.value);
  if (tensor == nullptr || node.results.size() != 1) return;
  const Value& old = graph.values[node.operands[tensor->position]];
  const Value& result = graph.values[node.results[0]];
  if (result.shape != old.shape || result.dtype != old.dtype ||
      !(dense_order(result) || are_alike(result, old))) {
    return;
  }
  tensor->whole = tensor->position;
  node.updates = {{tensor->position, tensor->position, 0}};
  call.op = call.traits->in_place;
  call.picks.clear();
  match_call(graph, node);
}

const Rewrite::Window* window_of(const Node& node) {
  const Match* match = node.match();
  return match != nullptr && match->rewrite && match->rewrite->window ? &*match->rewrite->window
                                                                      : nullptr;
}

/// Turns scatters into slices into updates, from the outermost in.
class ScatterJoiner {
 public:
  explicit ScatterJoiner(Graph& graph)
      : graph_(graph), uses_(graph), removed_(graph.nodes.size()) {}

  void run() {
    for (std::size_t at = graph_.nodes.size(); at-- != 0;) {
      if (!removed_[at] && window_of(graph_.nodes[at]) != nullptr && can_be_in_place(at)) join(at);
    }
    remove_nodes(graph_, removed_);
  }

 private:
  /// Otherwise it is better as a choice at each point, which fuses with its neighbours.
  [[nodiscard]] bool can_be_in_place(std::size_t at) const {
    const Node& node = graph_.nodes[at];
    const Value& whole = graph_.values[node.operands[window_of(node)->self]];
    const std::optional<std::size_t> from = uses_.producer(whole.base);
    const bool is_writable =
        from ? !is_generated(graph_.nodes[*from]) : graph_.is_written(whole.base);
    return is_writable && is_whole(graph_, whole) && uses_.dies_by(whole.base, at) &&
           are_alike(graph_.values[node.results[0]], whole);
  }

  /// The elements that a scatter replaces, as a view of the memory that `self` is in.
  [[nodiscard]] Value replaced_by(const Node& scatter) const {
    const Rewrite::Window& window = *window_of(scatter);
    Value part = graph_.values[scatter.operands[window.self]];
    part.shape = graph_.values[scatter.operands[window.source]].shape;
    part.offset = part.offset + window.start * part.strides[window.axis];
    part.strides[window.axis] = part.strides[window.axis] * window.step;
    if (window.step == 0) part.strides.erase(part.strides.begin() + window.axis);
    return part;
  }

  /// Whether the scatter puts each element of a changed copy of `original` back where it came from.
  [[nodiscard]] bool puts_back(const Node& scatter, const Value& original) const {
    const Value& source = graph_.values[scatter.operands[window_of(scatter)->source]];
    const Value& copy = graph_.values[source.base];
    const Value part = replaced_by(scatter);
    const std::optional<Sizes> strides = has_strides(copy, original.strides)
                                             ? source.strides
                                             : restride(source, copy, original.strides);
    return strides && has_strides(part, *strides) && part.base == original.base &&
           part.offset == original.offset && part.dtype == original.dtype &&
           source.dtype == part.dtype && source.offset == 0 &&
           product(source.shape) == product(copy.shape);
  }

  void join(std::size_t at) {
    const ValueId whole = graph_.nodes[at].operands[window_of(graph_.nodes[at])->self];
    const ValueId result = graph_.nodes[at].results[0];
    while (true) {
      Node& scatter = graph_.nodes[at];
      const ValueId source = scatter.operands[window_of(scatter)->source];
      const ValueId copy = graph_.values[source].base;
      const std::optional<std::size_t> inner =
          uses_.sole_reader(copy) ? uses_.producer(copy) : std::nullopt;
      const Rewrite::Window* window = inner ? window_of(graph_.nodes[*inner]) : nullptr;
      if (window != nullptr &&
          puts_back(scatter, graph_.values[graph_.nodes[*inner].operands[window->self]])) {
        removed_[std::exchange(at, *inner)] = true;
        continue;
      }
      removed_[at] = inner && widen(graph_.nodes[*inner], scatter, whole, result);
      if (removed_[at]) return;
      const ValueId target = add_view(graph_, replaced_by(scatter));
      Node assignment = make_assignment(graph_, scatter.name, source, target, whole, result);
      assignment.modules = scatter.modules;
      scatter = std::move(assignment);
      return;
    }
  }

  /// If the scatter only puts back what `node` has updated, makes the node update `whole` instead.
  bool widen(Node& node, const Node& scatter, ValueId whole, ValueId result) const {
    const ValueId copy = graph_.values[scatter.operands[window_of(scatter)->source]].base;
    bool is_widened = false;
    for (Update& update : node.updates) {
      if (node.results[update.result] != copy ||
          !puts_back(scatter, graph_.values[node.operands[update.whole]]) ||
          std::ranges::count(node.updates, update.result, &Update::result) != 1) {
        continue;
      }
      update.whole = node.operands.size();
      node.operands.push_back(whole);
      node.results[update.result] = result;
      is_widened = true;
    }
    return is_widened;
  }

  Graph& graph_;
  Uses uses_;
  std::vector<bool> removed_;
};

/// Gives a node copies of the other operands that lie in memory which it may overwrite.
///
///     x[i] = x[:2]     copies two rows, and not all of `x`
void separate_operands(Graph& graph, Node& node) {
  for (const Update& update : node.updates) {
    const Value whole = graph.values[node.operands[update.whole]];
    for (std::size_t at = 0; at < node.operands.size() && is_whole(graph, whole); ++at) {
      const auto is_updated = [&](const Update& each) {
        return each.target == at || each.whole == at;
      };
      if (graph.values[node.operands[at]].base != whole.base ||
          std::ranges::any_of(node.updates, is_updated)) {
        continue;
      }
      const ValueId copy = add_dense_like(graph, node.operands[at]);
      graph.nodes.push_back(
          make_copy(graph, node.name, std::exchange(node.operands[at], copy), copy));
    }
  }
}

}  // namespace

Graph find_updates(Graph graph, const Framework& framework) {
  for (Node& node : graph.nodes) {
    auto* call = std::get_if<Call>(&node.work);
    if (call == nullptr) continue;
    if (!call->traits->in_place.empty()) {
      use_twin(graph, node, *call);
    } else if (!call->pure) {
      const Framework::OpFacts facts = framework.facts_of(call->op);
      call->fills_results = facts.fills_results;
      declare_writes(graph, node, *call, facts.result_count);
    }
  }
  ScatterJoiner(graph).run();
  for (Node& node : std::exchange(graph.nodes, {})) {
    separate_operands(graph, node);
    graph.nodes.push_back(std::move(node));
  }
  return graph;
}

}  // namespace opbridge
