#include "graph/passes/partition.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "graph/ir/match.h"

namespace opbridge {
namespace {

/// Beyond this a kernel spills registers, and takes long to compile.
constexpr std::size_t kMostMembers = 96;
/// A kernel that needs a reduction of its whole domain, and then reads it again, has one thread.
constexpr double kMostSerialElements = 1 << 16;

using Axes = std::vector<int>;

/// For each axis that has a stride, the axis of `domain` with its extent and stride. Empty unless
/// that accounts for all of `in_domain`, so that both visit the same elements.
std::optional<Axes> align(const Sizes& space, const Sizes& in_space, const Sizes& domain,
                          Sizes in_domain) {
  Axes axes(space.size(), -1);
  for (std::size_t axis = 0; axis < space.size(); ++axis) {
    if (in_space[axis] == 0) continue;
    std::size_t at = 0;
    while (at < domain.size() && (domain[at] != space[axis] || in_domain[at] != in_space[axis]))
      ++at;
    if (at == domain.size()) return std::nullopt;
    axes[axis] = static_cast<int>(at);
    in_domain[at] = 0;
  }
  return in_domain == Sizes(domain.size()) ? std::optional(axes) : std::nullopt;
}

Sizes selected(const Sizes& extents, const std::vector<bool>& mask) {
  Sizes chosen;
  for (std::size_t axis = 0; axis < mask.size(); ++axis) {
    if (mask[axis] && extents[axis] != 1) chosen.push_back(extents[axis]);
  }
  return chosen;
}

bool any(const std::vector<bool>& mask) { return std::ranges::find(mask, true) != mask.end(); }

/// Works from the last node to the first, so that all of a node's readers have their places.
class Partitioner {
 public:
  Partitioner(const Graph& graph, bool merge)
      : graph_(graph),
        merge_(merge),
        producer_(graph.values.size()),
        uses_(graph.values.size()),
        group_of_(graph.nodes.size()),
        members_(graph.nodes.size()),
        rows_(graph.nodes.size()),
        follows_(graph.nodes.size()),
        groups_(graph.nodes.size()) {}

  std::vector<Group> run() {
    for (std::size_t at = 0; at < graph_.nodes.size(); ++at) survey(at);
    std::vector<bool> is_output(graph_.values.size());
    for (const ValueId id : graph_.outputs) is_output[graph_.values[id].base] = true;
    for (std::size_t at = graph_.nodes.size(); at-- != 0;) {
      const Node& node = graph_.nodes[at];
      if (is_fill(node) && uses_[node.results[0]].empty() && !is_output[node.results[0]]) continue;
      place(at);
    }
    for (const Graph::Argument& argument : graph_.arguments) merge_readers(argument.value);

    std::vector<Group> groups;
    for (Growing& group : groups_) {
      if (group.nodes.empty()) continue;
      std::ranges::sort(group.nodes);
      Group& done = groups.emplace_back(Group{group.domain, group.reduced});
      for (const std::size_t node : group.nodes) done.members.push_back(std::move(members_[node]));
    }
    return groups;
  }

 private:
  struct Use {
    std::size_t node;
    ValueId value;
    /// Its position in the match, if the reader could compute the value in passing.
    std::optional<std::size_t> operand;
  };

  /// Its position in `groups_` is the place in the graph where it runs.
  struct Growing {
    Sizes domain;
    std::vector<bool> reduced;
    std::vector<std::size_t> nodes;
    bool has_matmul = false;
    /// One past the last place whose results it reads, among the nodes that have been placed.
    std::size_t earliest = 0;
  };

  void survey(std::size_t at) {
    const Node& node = graph_.nodes[at];
    for (const ValueId id : node.results) producer_[id] = at;
    const Match* match = node.match();
    if (match == nullptr || match->row->gathering == Gathering::kMatmul) return;
    if (match->row->reduces()) {
      rows_[at] = selected(space_of(graph_, node), match->reduced);
      follows_[at] = at + 1;
      return;
    }
    for (const ValueId id : node.operands) {
      const std::optional<std::size_t> from = producer_[graph_.values[id].base];
      if (!from || follows_[*from] <= follows_[at]) continue;
      follows_[at] = follows_[*from];
      rows_[at] = rows_[*from];
    }
  }

  void place(std::size_t at) {
    const Node& node = graph_.nodes[at];
    members_[at].node = at;
    for (const ValueId id : node.results) merge_readers(id);
    if (!join_first_reader(at)) start_group(at);
    Growing& group = groups_[group_of_[at]];
    group.nodes.push_back(at);
    group.has_matmul |= node.match() != nullptr && is_factor(*node.match(), 0);
    for (const ValueId id : node.results) {
      for (const Use& use : uses_[id]) {
        if (group_of_[use.node] == group_of_[at]) continue;
        std::size_t& earliest = groups_[group_of_[use.node]].earliest;
        earliest = std::max(earliest, group_of_[at] + 1);
      }
    }
    record_uses(at);
  }

  void record_uses(std::size_t at) {
    const Node& node = graph_.nodes[at];
    const Match* match = node.match();
    if (match == nullptr) {
      for (const ValueId id : node.operands) uses_[graph_.values[id].base].push_back({at, id});
      return;
    }
    for (std::size_t operand = 0; operand < match->operands.size(); ++operand) {
      const auto* tensor = match->operands[operand].as<Attribute::Tensor>();
      if (tensor == nullptr) continue;
      const ValueId id = node.operands[tensor->position];
      const ValueId base = graph_.values[id].base;
      if (is_factor(*match, operand) || graph_.values[id].dtype != graph_.values[base].dtype) {
        uses_[base].push_back({at, id});
      } else if (!producer_[base] || !is_fill(graph_.nodes[*producer_[base]])) {
        uses_[base].push_back({at, id, operand});
      }
    }
  }

  void start_group(std::size_t at) {
    group_of_[at] = at;
    const Node& node = graph_.nodes[at];
    if (node.match() == nullptr) return;
    const Sizes& space = space_of(graph_, node);
    Growing& group = groups_[at];
    members_[at].axes.assign(space.size(), -1);
    for (std::size_t axis = 0; axis < space.size(); ++axis) {
      if (space[axis] == 1) continue;
      members_[at].axes[axis] = static_cast<int>(group.domain.size());
      group.domain.push_back(space[axis]);
      group.reduced.push_back(node.match()->row->reduces() && node.match()->reduced[axis]);
    }
  }

  /// By the axes of the reader's domain.
  [[nodiscard]] Sizes strides_of(const Use& use) const {
    return members_[use.node].place(operand_strides(graph_, graph_.nodes[use.node], *use.operand),
                                    groups_[group_of_[use.node]].domain.size());
  }

  bool join_first_reader(std::size_t at) {
    const Node& node = graph_.nodes[at];
    if (!merge_ || node.match() == nullptr || uses_[node.results[0]].empty()) return false;
    std::size_t first = graph_.nodes.size();
    for (const Use& use : uses_[node.results[0]]) first = std::min(first, group_of_[use.node]);
    Growing& group = groups_[first];
    if (group.nodes.size() >= kMostMembers) return false;

    std::optional<Axes> axes;
    bool is_broadcast = false;
    for (const Use& use : uses_[node.results[0]]) {
      if (group_of_[use.node] != first) continue;
      if (!use.operand || graph_.values[use.value].offset != 0) return false;
      const std::optional<Axes> seen = align(space_of(graph_, node), result_strides(graph_, node),
                                             group.domain, strides_of(use));
      if (!seen || (axes && axes != seen)) return false;
      axes = seen;
      is_broadcast |= product(space_of(graph_, graph_.nodes[use.node])) != 1;
    }
    std::vector<bool> others(group.domain.size(), true);
    for (const int axis : *axes) {
      if (axis >= 0) others[axis] = false;
    }
    const bool is_total = std::ranges::find(others, false) == others.end();
    if (is_total && is_broadcast && product(group.domain).typical() > kMostSerialElements) {
      return false;
    }
    if (!adapt(group, at, others, *axes)) return false;
    group_of_[at] = first;
    members_[at].axes = std::move(*axes);
    return true;
  }

  /// Makes the group's reduced axes suit the node, if it can. `others` are the axes along which the
  /// node's result does not vary. A reduction's `axes` are completed.
  bool adapt(Growing& group, std::size_t at, std::vector<bool> others, Axes& axes) const {
    const Match& match = *graph_.nodes[at].match();
    const bool reduces = match.row->reduces() && !rows_[at].empty();
    if (!any(others) && !reduces) {
      // Joining a reduction of other axes would part the node from the one that it follows.
      return rows_[at].empty() || !any(group.reduced) ||
             rows_[at] == selected(group.domain, group.reduced);
    }
    if (is_factor(match, 0) || (any(group.reduced) && others != group.reduced)) return false;
    if (!any(others)) {
      if (group.has_matmul) return false;
      group.domain.insert(group.domain.end(), rows_[at].begin(), rows_[at].end());
      others.resize(group.domain.size(), true);
    } else if ((reduces || !any(group.reduced)) && rows_[at] != selected(group.domain, others)) {
      return false;
    }
    group.reduced = others;
    const Sizes& space = space_of(graph_, graph_.nodes[at]);
    auto next = others.begin();
    for (std::size_t axis = 0; reduces && axis < space.size(); ++axis) {
      if (!match.reduced[axis] || space[axis] == 1) continue;
      next = std::find(next, others.end(), true);
      axes[axis] = static_cast<int>(next++ - others.begin());
    }
    return true;
  }

  void merge_readers(ValueId id) {
    if (!merge_) return;
    std::vector<Use> uses = uses_[id];
    std::erase_if(uses, [](const Use& use) { return !use.operand; });
    std::ranges::sort(uses, {}, [&](const Use& use) { return group_of_[use.node]; });
    const std::optional<std::size_t> from = producer_[id];
    for (std::size_t anchor = 0, at = 1; at < uses.size(); ++at) {
      if (!merge(uses[anchor], uses[at], from ? rows_[*from] : Sizes())) anchor = at;
    }
  }

  /// Moves the later reader's group up into the earlier one's. `rows` is as `rows_` for the value.
  bool merge(const Use& earlier, const Use& later, const Sizes& rows) {
    const std::size_t place = group_of_[earlier.node];
    Growing& into = groups_[place];
    Growing& from = groups_[group_of_[later.node]];
    if (&into == &from) return true;
    if (place > group_of_[later.node] || from.earliest > place ||
        into.nodes.size() + from.nodes.size() > kMostMembers ||
        into.domain.size() != from.domain.size() ||
        graph_.values[earlier.value].offset != graph_.values[later.value].offset) {
      return false;
    }
    const std::optional<Axes> axes =
        align(from.domain, strides_of(later), into.domain, strides_of(earlier));
    if (!axes || std::ranges::find(*axes, -1) != axes->end()) return false;
    std::vector<bool> reduced(axes->size());
    for (std::size_t axis = 0; axis < axes->size(); ++axis)
      reduced[(*axes)[axis]] = from.reduced[axis];
    if (reduced != into.reduced) {
      if (any(reduced) && any(into.reduced)) return false;
      if (!any(reduced)) reduced = into.reduced;
      if (!rows.empty() && rows != selected(into.domain, reduced)) return false;
    }
    into.reduced = reduced;
    into.has_matmul |= from.has_matmul;
    into.earliest = std::max(into.earliest, from.earliest);
    for (const std::size_t node : std::exchange(from.nodes, {})) {
      for (int& axis : members_[node].axes) axis = axis < 0 ? axis : (*axes)[axis];
      group_of_[node] = place;
      into.nodes.push_back(node);
    }
    return true;
  }

  const Graph& graph_;
  bool merge_;
  /// Both by value.
  std::vector<std::optional<std::size_t>> producer_;
  std::vector<std::vector<Use>> uses_;
  /// The rest are by node.
  std::vector<std::size_t> group_of_;
  std::vector<Group::Member> members_;
  /// The extents that the node reduces, or else that the last reduction behind it does, and one
  /// past that reduction's position.
  std::vector<Sizes> rows_;
  std::vector<std::size_t> follows_;
  std::vector<Growing> groups_;
};

}  // namespace

Sizes Group::Member::place(const Sizes& strides, std::size_t domain_rank) const {
  Sizes placed(domain_rank);
  for (std::size_t axis = 0; axis < axes.size(); ++axis) {
    if (axes[axis] >= 0) placed[axes[axis]] = strides[axis];
  }
  return placed;
}

std::vector<Group> partition(const Graph& graph, bool merge) {
  return Partitioner(graph, merge).run();
}

}  // namespace opbridge
