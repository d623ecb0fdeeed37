#include "graph/passes/partition.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "graph/ir/uses.h"

namespace opbridge {
namespace {

using Axes = std::vector<int>;
using AxisMask = std::vector<bool>;

/// For each axis of `space` that has a stride, the axis of `domain` with its extent and stride.
/// Empty unless that accounts for all of `in_domain`, so that both visit the same elements.
///
///     space [4, 6] with strides [6, 1];  domain [6, 3, 4] with strides [1, 0, 6]     [2, 0]
///     space [4, 6] with strides [6, 1];  domain [24] with strides [1]                none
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

Sizes selected(const Sizes& extents, const AxisMask& mask) {
  Sizes chosen;
  for (std::size_t axis = 0; axis < mask.size(); ++axis) {
    if (mask[axis] && extents[axis] != 1) chosen.push_back(extents[axis]);
  }
  return chosen;
}

bool any(const AxisMask& mask) { return std::ranges::find(mask, true) != mask.end(); }

double depth_of(const Fused& fused) {
  double depth = 0;
  for (const Fused::Term& term : fused.terms)
    depth += term.kind == Fused::Term::Kind::kDot ? term.size.typical() : 0;
  return depth;
}

/// Works from the last node to the first, so that all of a node's readers have their places.
class Partitioner {
 public:
  Partitioner(const Graph& graph, const FusionPolicy& policy, bool merge)
      : graph_(graph),
        policy_(policy),
        merge_(merge),
        uses_(graph),
        reads_(graph.values.size()),
        group_of_(graph.nodes.size()),
        members_(graph.nodes.size()),
        lineages_(graph.nodes.size()),
        groups_(graph.nodes.size()) {}

  std::vector<Group> run() {
    for (std::size_t at = 0; at < graph_.nodes.size(); ++at) trace_lineage(at);
    for (std::size_t at = graph_.nodes.size(); at-- != 0;) place(at);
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
  using Kind = Fused::Term::Kind;

  static constexpr double kFewRows = 8;

  struct Read {
    std::size_t node;
    /// Set for a plain load: one that is affine and unguarded, and that no index is made of. Only
    /// there could the reader take the value from a register.
    const Index* address = nullptr;
  };

  /// The last reduction that a node is or is computed from.
  struct Lineage {
    /// The extents that it reduces. Empty if there is none.
    Sizes row;
    /// One past its position.
    std::size_t end = 0;
  };

  /// Its position in `groups_` is the place in the graph where it runs.
  struct Growing {
    Sizes domain;
    AxisMask reduced;
    std::vector<std::size_t> nodes;
    std::size_t ops = 0;
    /// The multiplications of its matmuls at each point.
    double depth = 0;
    /// The first place where it may run, given the nodes that have been placed.
    std::size_t earliest = 0;
  };

  [[nodiscard]] const Fused* fused(std::size_t at) const {
    return std::get_if<Fused>(&graph_.nodes[at].work);
  }

  void trace_lineage(std::size_t at) {
    const Fused* own = fused(at);
    if (own == nullptr || own->has(Kind::kDot) || !yields_elements(at)) return;
    if (own->has_rows()) {
      lineages_[at] = {selected(own->domain, own->reduced), at + 1};
      return;
    }
    for (const ValueId id : graph_.nodes[at].operands) {
      const std::optional<std::size_t> from = uses_.producer(graph_.values[id].base);
      if (from && lineages_[*from].end > lineages_[at].end) lineages_[at] = lineages_[*from];
    }
  }

  /// Whether what the node stores at a point is an element of its result. That is not so for an
  /// update, which leaves most elements out, or for a partial sum, which needs other rows.
  [[nodiscard]] bool yields_elements(std::size_t at) const {
    return graph_.nodes[at].updates.empty() && !fused(at)->stores[0].block_stride;
  }

  void place(std::size_t at) {
    const Node& node = graph_.nodes[at];
    members_[at].node = at;
    for (const ValueId id : node.results) merge_readers(id);
    if (!join_first_reader(at)) start_group(at);
    Growing& group = groups_[group_of_[at]];
    group.nodes.push_back(at);
    for (const ValueId id : node.results) {
      for (const Read& read : reads_[id]) {
        if (group_of_[read.node] == group_of_[at]) continue;
        std::size_t& earliest = groups_[group_of_[read.node]].earliest;
        earliest = std::max(earliest, group_of_[at] + 1);
      }
    }
    if (const Fused* own = fused(at)) {
      group.ops += own->ops.size();
      group.depth += depth_of(*own);
      return record_loads(at, *own);
    }
    for (const ValueId id : node.operands) reads_[graph_.values[id].base].push_back({at});
  }

  void record_loads(std::size_t at, const Fused& own) {
    const Node& node = graph_.nodes[at];
    const std::vector<bool> behind_indices = own.terms_behind_indices();
    for (TermId id = 0; id < own.terms.size(); ++id) {
      const Fused::Term& term = own.terms[id];
      for (const auto& [tensor, address] : term.accesses) {
        const ValueId base = graph_.values[node.operands[tensor]].base;
        const bool is_plain = term.kind == Kind::kLoad && term.inputs.empty() &&
                              address.terms.empty() && !behind_indices[id] &&
                              base == node.operands[tensor];
        reads_[base].push_back({at, is_plain ? &address : nullptr});
      }
    }
    for (const Update& update : node.updates) {
      reads_[graph_.values[node.operands[update.whole]].base].push_back({at});
    }
  }

  void start_group(std::size_t at) {
    group_of_[at] = at;
    const Fused* own = fused(at);
    if (own == nullptr) return;
    Growing& group = groups_[at];
    // Any earlier, it might run before a reader of the old value.
    if (!graph_.nodes[at].updates.empty()) group.earliest = at;
    members_[at].axes.assign(own->domain.size(), -1);
    for (std::size_t axis = 0; axis < own->domain.size(); ++axis) {
      if (own->domain[axis] == 1) continue;
      members_[at].axes[axis] = static_cast<int>(group.domain.size());
      group.domain.push_back(own->domain[axis]);
      group.reduced.push_back(own->reduced[axis]);
    }
  }

  /// By the axes of the reader's group.
  [[nodiscard]] Sizes strides_of(const Read& read) const {
    return members_[read.node].place(read.address->strides,
                                     groups_[group_of_[read.node]].domain.size());
  }

  bool join_first_reader(std::size_t at) {
    if (!merge_ || fused(at) == nullptr || !yields_elements(at)) return false;
    const std::vector<Read>& reads = reads_[graph_.nodes[at].results[0]];
    std::size_t first = graph_.nodes.size();
    for (const Read& read : reads) first = std::min(first, group_of_[read.node]);
    if (first >= uses_.deadline(graph_, at)) return false;
    Growing& group = groups_[first];
    std::optional<Axes> axes = axes_in_group(at, first);
    if (!axes || group.ops >= policy_.most_ops) return false;

    AxisMask unvarying(group.domain.size(), true);
    for (const int axis : *axes) {
      if (axis >= 0) unvarying[axis] = false;
    }
    if (would_serialise(at, first, unvarying) || !adapt(group, at, unvarying, *axes)) return false;
    group_of_[at] = first;
    members_[at].axes = std::move(*axes);
    return true;
  }

  /// The group's axis for each axis of the node's result. Empty unless all the group's reads of
  /// that result take it whole, and in one way.
  ///
  ///     y = exp(x);  y.t() + 1      the group's axes are those of `y`, exchanged
  ///     y = exp(x);  y.t() + y      none: one point would need two elements
  [[nodiscard]] std::optional<Axes> axes_in_group(std::size_t at, std::size_t place) const {
    std::optional<Axes> axes;
    for (const Read& read : reads_[graph_.nodes[at].results[0]]) {
      if (group_of_[read.node] != place) continue;
      if (read.address == nullptr || read.address->offset != 0) return std::nullopt;
      const std::optional<Axes> seen =
          align(fused(at)->domain, fused(at)->stores[0].access.index.strides, groups_[place].domain,
                strides_of(read));
      if (!seen || (axes && axes != seen)) return std::nullopt;
      axes = seen;
    }
    return axes;
  }

  /// A row is one thread's work, so a group should not make one row of a large domain.
  ///
  ///     x - x.mean()     two kernels if `x` is large, each of which uses all the threads
  [[nodiscard]] bool would_serialise(std::size_t at, std::size_t place,
                                     const AxisMask& unvarying) const {
    const auto spreads_it = [&](const Read& read) {
      return group_of_[read.node] == place && product(fused(read.node)->domain) != 1;
    };
    return std::ranges::count(unvarying, false) == 0 &&
           product(groups_[place].domain).typical() > policy_.most_serial_elements &&
           std::ranges::any_of(reads_[graph_.nodes[at].results[0]], spreads_it);
  }

  /// For the same reason, a matmul that threads could share stays out of a group with few rows.
  ///
  ///     rms_norm(x[1, 1536] @ w)     two kernels
  [[nodiscard]] bool would_serialise_matmul(const Growing& group, const AxisMask& reduced,
                                            double added_depth) const {
    const double row = product(selected(group.domain, reduced)).typical();
    const double all = product(group.domain).typical();
    return any(reduced) && all < kFewRows * row &&
           all * (group.depth + added_depth) > policy_.most_serial_elements;
  }

  /// A pointwise node stays with the reduction that it follows, rather than join one of other axes.
  ///
  ///     y = x / x.sum(0);  s = y.sum(1)     the division ends the first kernel
  [[nodiscard]] bool would_leave_its_reduction(std::size_t at, const Growing& group) const {
    const Sizes& row = lineages_[at].row;
    return !row.empty() && any(group.reduced) && row != selected(group.domain, group.reduced);
  }

  /// A group sweeps one set of axes, so a value that is the same along some can be computed in it
  /// only once a row, with those axes as the row.
  ///
  ///     m = amax(x, 1);  y = exp(x - m);  s = sum(y, 1)     one kernel
  ///     m = amax(x, 1);  y = exp(x - m);  s = sum(y, 0)     two
  static bool sweeps_other_axes(const Growing& group, const AxisMask& unvarying) {
    return any(group.reduced) && unvarying != group.reduced;
  }

  /// A value of each row may give a group its rows only if it is, or follows, a reduction of them.
  ///
  ///     x / x.sum(1)     one kernel, by rows
  ///     x * w.exp()      two, since one would compute `exp` again for each row of `x`
  [[nodiscard]] bool brings_these_rows(std::size_t at, const Growing& group,
                                       const AxisMask& unvarying) const {
    const bool only_uses_them = !fused(at)->has_rows() && any(group.reduced);
    return only_uses_them || lineages_[at].row == selected(group.domain, unvarying);
  }

  /// Makes the group's reduced axes suit the node, if it can. `unvarying` are the group's axes
  /// along which the node's result is the same. A reduction's `axes` are completed.
  bool adapt(Growing& group, std::size_t at, AxisMask unvarying, Axes& axes) const {
    const Fused& own = *fused(at);
    if (!any(unvarying) && !own.has_rows()) {
      return !would_leave_its_reduction(at, group) &&
             !would_serialise_matmul(group, group.reduced, depth_of(own));
    }
    if (own.has(Kind::kDot) || sweeps_other_axes(group, unvarying)) return false;
    if (any(unvarying)) {
      if (!brings_these_rows(at, group, unvarying)) return false;
    } else {
      // As for `sqrt(x.sum(1))`: the group gains the axes, and what it had is then done once a row.
      if (group.depth != 0) return false;
      group.domain.insert(group.domain.end(), lineages_[at].row.begin(), lineages_[at].row.end());
      unvarying.resize(group.domain.size(), true);
    }
    group.reduced = unvarying;
    auto next = unvarying.begin();
    for (std::size_t axis = 0; axis < own.domain.size(); ++axis) {
      if (!own.reduced[axis]) continue;
      next = std::find(next, unvarying.end(), true);
      axes[axis] = static_cast<int>(next++ - unvarying.begin());
    }
    return true;
  }

  /// Merges neighbouring groups that load this value alike, so that it is read once.
  ///
  ///     a = x.sum(1);  b = x.amax(1);  c = x + 1     one kernel with three results
  void merge_readers(ValueId id) {
    if (!merge_) return;
    std::vector<Read> reads = reads_[id];
    std::erase_if(reads, [](const Read& read) { return read.address == nullptr; });
    std::ranges::sort(reads, {}, [&](const Read& read) { return group_of_[read.node]; });
    const std::optional<std::size_t> from = uses_.producer(id);
    for (std::size_t anchor = 0, at = 1; at < reads.size(); ++at) {
      if (!merge(reads[anchor], reads[at], from ? lineages_[*from].row : Sizes())) anchor = at;
    }
  }

  /// For each axis of the later reader's group, the earlier one's. Empty unless both visit the same
  /// elements of the value, each at one point.
  [[nodiscard]] std::optional<Axes> shared_axes(const Read& earlier, const Read& later) const {
    const Sizes& into = groups_[group_of_[earlier.node]].domain;
    const Sizes& from = groups_[group_of_[later.node]].domain;
    if (into.size() != from.size() || earlier.address->offset != later.address->offset) return {};
    std::optional<Axes> axes = align(from, strides_of(later), into, strides_of(earlier));
    return axes && std::ranges::count(*axes, -1) == 0 ? std::move(axes) : std::nullopt;
  }

  /// The axes that two groups would reduce as one. Empty if they disagree, or if the value's own
  /// reduction, over `row`, could then join neither.
  static std::optional<AxisMask> shared_rows(const Growing& into, const Growing& from,
                                             const Axes& axes, const Sizes& row) {
    AxisMask reduced(axes.size());
    for (std::size_t axis = 0; axis < axes.size(); ++axis) reduced[axes[axis]] = from.reduced[axis];
    if (reduced == into.reduced) return reduced;
    if (any(reduced) && any(into.reduced)) return std::nullopt;
    if (!any(reduced)) reduced = into.reduced;
    return row.empty() || row == selected(into.domain, reduced) ? std::optional(reduced)
                                                                : std::nullopt;
  }

  /// Moves the later reader's group up into the earlier one's, if all that it reads exists there.
  bool merge(const Read& earlier, const Read& later, const Sizes& row) {
    const std::size_t place = group_of_[earlier.node];
    Growing& into = groups_[place];
    Growing& from = groups_[group_of_[later.node]];
    if (&into == &from) return true;
    const bool can_move_up = place < group_of_[later.node] && from.earliest <= place;
    if (!can_move_up || into.ops + from.ops > policy_.most_ops) return false;
    const std::optional<Axes> axes = shared_axes(earlier, later);
    const std::optional<AxisMask> reduced =
        axes ? shared_rows(into, from, *axes, row) : std::nullopt;
    if (!reduced || would_serialise_matmul(into, *reduced, from.depth)) return false;
    into.reduced = *reduced;
    into.ops += from.ops;
    into.depth += from.depth;
    into.earliest = std::max(into.earliest, from.earliest);
    for (const std::size_t node : std::exchange(from.nodes, {})) {
      for (int& axis : members_[node].axes) axis = axis < 0 ? axis : (*axes)[axis];
      group_of_[node] = place;
      into.nodes.push_back(node);
    }
    return true;
  }

  const Graph& graph_;
  const FusionPolicy& policy_;
  bool merge_;
  Uses uses_;
  /// By value: the reads of the nodes that have been placed.
  std::vector<std::vector<Read>> reads_;
  /// The rest are by node.
  std::vector<std::size_t> group_of_;
  std::vector<Group::Member> members_;
  std::vector<Lineage> lineages_;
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

std::vector<Group> partition(const Graph& graph, const FusionPolicy& policy, bool merge) {
  return Partitioner(graph, policy, merge).run();
}

}  // namespace opbridge
