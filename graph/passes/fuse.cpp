#include "graph/passes/fuse.h"

#include <algorithm>
#include <unordered_map>

namespace opbridge {
namespace {

class Fuser {
 public:
  Fuser(const Graph& graph, const Group& group)
      : graph_(graph), group_(group), fused_{group.domain, group.reduced} {}

  /// Updates `needed`, which says by value whether a later node reads it from memory.
  Node run(std::vector<bool>& needed) {
    for (const Group::Member& member : group_.members) take(member);
    // With nothing to store, the group is dead code that was meant to stay.
    const bool is_dead = std::ranges::none_of(group_.members, [&](const Group::Member& member) {
      return needed[graph_.nodes[member.node].results[0]];
    });
    for (const Group::Member& member : group_.members) {
      const Node& node = graph_.nodes[member.node];
      if (needed[node.results[0]] || is_dead) store(node);
    }
    fused_.drop_unused_terms();
    for (Fused::Store& store : fused_.stores) store.access.tensor += node_.operands.size();
    for (const ValueId id : node_.operands) needed[graph_.values[id].base] = true;
    fused_.pattern = pattern();
    node_.name = "fused";
    for (std::size_t at = 0; at < std::min<std::size_t>(fused_.ops.size(), kMostNamed); ++at) {
      node_.name += "_" + fused_.ops[at];
    }
    node_.work = std::move(fused_);
    return std::move(node_);
  }

 private:
  using Kind = Fused::Term::Kind;

  static constexpr std::size_t kMostNamed = 6;

  /// Adds a member's terms, over the group's axes.
  void take(const Group::Member& member) {
    const Node& node = graph_.nodes[member.node];
    const auto& own = std::get<Fused>(node.work);
    std::vector<TermId> renamed;
    const auto move = [&](Index& index) {
      index.strides = member.place(index.strides, group_.domain.size());
      for (auto& [term, multiple] : index.terms) term = renamed[term];
    };
    for (Fused::Term term : own.terms) {
      // The partition has made sure that such a load is of the element at this point.
      if (term.kind == Kind::kLoad) {
        const auto computed = stores_.find(node.operands[term.accesses[0].tensor]);
        if (computed != stores_.end()) {
          renamed.push_back(computed->second.term);
          continue;
        }
      }
      for (TermId& input : term.inputs) input = renamed[input];
      std::ranges::for_each(term.indices, move);
      for (Fused::Access& access : term.accesses) {
        access.tensor = node_.add_operand(node.operands[access.tensor]);
        move(access.index);
      }
      renamed.push_back(fused_.add(std::move(term)));
    }
    Fused::Store& store = stores_[node.results[0]] = own.stores[0];
    store.term = renamed[store.term];
    move(store.access.index);
    fused_.ops.insert(fused_.ops.end(), own.ops.begin(), own.ops.end());
    node_.modules.insert(node_.modules.end(), node.modules.begin(), node.modules.end());
  }

  /// The store's tensor does not count the operands yet.
  void store(const Node& node) {
    for (const Update& update : node.updates) {
      node_.updates.push_back({node_.operands.size(), node_.operands.size(), node_.results.size()});
      node_.operands.push_back(node.operands[update.whole]);
    }
    Fused::Store& store = fused_.stores.emplace_back(stores_.at(node.results[0]));
    store.access.tensor = node_.results.size();
    if (store.block_stride) fused_.rows_per_block = std::get<Fused>(node.work).rows_per_block;
    node_.results.push_back(node.results[0]);
  }

  [[nodiscard]] std::string pattern() const {
    if (fused_.has(Kind::kDot)) return "matmul";
    if (fused_.has(Kind::kReduce) || fused_.rows_per_block != 0) return "reduction";
    if (!node_.updates.empty()) return "update";
    if (fused_.has(Kind::kTest) || std::ranges::count(fused_.terms_behind_indices(), true) != 0) {
      return "indexing";
    }
    const bool is_flat = std::ranges::all_of(fused_.terms, [&](const Fused::Term& term) {
      return term.accesses.empty() ||
             term.accesses[0].index.strides == fused_.stores[0].access.index.strides;
    });
    return is_flat ? "elementwise" : "broadcast";
  }

  const Graph& graph_;
  const Group& group_;
  Fused fused_;
  Node node_;
  /// By value: what would store each member's result.
  std::unordered_map<ValueId, Fused::Store> stores_;
};

}  // namespace

Graph fuse(Graph graph, std::span<const Group> groups) {
  std::vector<bool> needed(graph.values.size());
  for (const ValueId id : graph.outputs) needed[graph.values[id].base] = true;
  std::vector<Node> nodes(groups.size());
  for (std::size_t at = groups.size(); at-- != 0;) {
    Node& first = graph.nodes[groups[at].members[0].node];
    if (std::holds_alternative<Fused>(first.work)) {
      nodes[at] = Fuser(graph, groups[at]).run(needed);
      continue;
    }
    for (const ValueId id : first.operands) needed[graph.values[id].base] = true;
    nodes[at] = std::move(first);
  }
  graph.nodes = std::move(nodes);
  return graph;
}

}  // namespace opbridge
