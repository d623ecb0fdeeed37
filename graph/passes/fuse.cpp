#include "graph/passes/fuse.h"

#include <algorithm>
#include <unordered_map>

#include "graph/ir/edit.h"
#include "graph/ir/match.h"

namespace opbridge {
namespace {

using Term = Fused::Term;
using Kind = Term::Kind;

std::string short_name(const Node& node) {
  if (node.name == kLayoutTransform) return node.name;
  const std::string& op = std::get<Call>(node.work).op;
  const std::size_t start = op.rfind(':') + 1;
  return op.substr(start, op.find('.') - start);
}

std::string pattern_of(const Fused& fused) {
  const auto has = [&](Kind kind) {
    return std::ranges::find(fused.terms, kind, &Term::kind) != fused.terms.end();
  };
  if (has(Kind::kDot)) return "matmul";
  if (has(Kind::kReduce)) return "reduction";
  const bool is_flat = std::ranges::all_of(fused.terms, [&](const Term& term) {
    return term.accesses.empty() || term.accesses[0].strides == fused.stores[0].access.strides;
  });
  return is_flat ? "elementwise" : "broadcast";
}

class Fuser {
 public:
  /// `fills` gives the node behind each value that is a fill.
  Fuser(const Graph& graph, const Group& group, const std::vector<const Node*>& fills)
      : graph_(graph), group_(group), fills_(fills), fused_{group.domain, group.reduced} {}

  /// Updates `needed`, which says by value whether a later node reads it from memory.
  Node run(std::vector<bool>& needed) {
    for (const Group::Member& member : group_.members) {
      const Node& node = graph_.nodes[member.node];
      computed_[node.results[0]] = compute(node, member);
      fused_.ops.push_back(short_name(node));
    }
    // With nothing to store, the group is dead code that was meant to stay.
    const bool is_dead = std::ranges::none_of(group_.members, [&](const Group::Member& member) {
      return needed[graph_.nodes[member.node].results[0]];
    });
    for (const Group::Member& member : group_.members) {
      const Node& node = graph_.nodes[member.node];
      const ValueId id = node.results[0];
      if (!needed[id] && !is_dead) continue;
      fused_.stores.push_back({computed_[id],
                               {node_.operands.size() + node_.results.size(),
                                member.place(result_strides(graph_, node), group_.domain.size())}});
      node_.results.push_back(id);
    }
    for (const ValueId id : node_.operands) needed[graph_.values[id].base] = true;
    fused_.pattern = pattern_of(fused_);
    node_.name = "fused";
    for (std::size_t at = 0; at < std::min<std::size_t>(fused_.ops.size(), kMostNamed); ++at) {
      node_.name += "_" + fused_.ops[at];
    }
    node_.work = std::move(fused_);
    return std::move(node_);
  }

 private:
  static constexpr std::size_t kMostNamed = 6;

  std::size_t add(Term term) {
    fused_.terms.push_back(std::move(term));
    return fused_.terms.size() - 1;
  }

  std::size_t cast(std::size_t term, DType dtype) {
    return fused_.terms[term].dtype == dtype ? term : add({Kind::kCast, dtype, {term}});
  }

  std::size_t integer(const Size& size) {
    return add({.kind = Kind::kInteger, .dtype = DType::kInt64, .size = size});
  }

  static ValueId value_of(const Node& node, std::size_t operand) {
    return node.operands[node.match()->operands[operand].as<Attribute::Tensor>()->position];
  }

  Fused::Access access(const Node& node, const Group::Member& member, std::size_t operand) {
    const ValueId id = value_of(node, operand);
    const Value& value = graph_.values[id];
    const auto known = std::ranges::find_if(node_.operands, [&](ValueId other) {
      const Value& seen = graph_.values[other];
      return seen.base == value.base && seen.dtype == value.dtype && seen.offset == value.offset;
    });
    const auto tensor = static_cast<std::size_t>(known - node_.operands.begin());
    if (known == node_.operands.end()) node_.operands.push_back(id);
    return {tensor, member.place(operand_strides(graph_, node, operand), group_.domain.size())};
  }

  /// In the operand's own dtype.
  std::size_t read(const Node& node, const Group::Member& member, std::size_t operand) {
    const Attribute& given = node.match()->operands[operand];
    if (const auto* size = given.as<Size>()) return integer(*size);
    if (const auto* flag = given.as<bool>()) return integer(*flag ? 1 : 0);
    if (const auto* real = given.as<double>()) {
      return add({.kind = Kind::kReal, .dtype = DType::kFloat64, .real = *real});
    }
    const Value& value = graph_.values[value_of(node, operand)];
    if (value.dtype == graph_.values[value.base].dtype) {
      if (computed_.contains(value.base)) return computed_[value.base];
      if (const Node* fill = fills_[value.base]) return computed_[value.base] = compute(*fill, {});
    }
    Term load{.dtype = value.dtype, .accesses = {access(node, member, operand)}};
    const auto known = std::ranges::find_if(fused_.terms, [&](const Term& term) {
      return term.kind == Kind::kLoad && term.accesses == load.accesses;
    });
    return known == fused_.terms.end() ? add(std::move(load)) : known - fused_.terms.begin();
  }

  /// Whether PyTorch's kernel for 16-bit floats takes the operand at float32's precision.
  [[nodiscard]] bool stays_wide(const Node& node, std::size_t operand) const {
    const Match& match = *node.match();
    if (!is_inexact(match.compute) || match.row->typing == Typing::kCompare) return false;
    const bool is_number = match.operands[operand].as<Attribute::Tensor>() == nullptr;
    if (graph_.device.device_type != kDLCPU) return is_number;
    return (is_number || graph_.values[value_of(node, operand)].shape.empty()) &&
           !match.row->unrounded.empty() &&
           formula_parameters(*match.row)[operand] == match.row->unrounded;
  }

  std::size_t convert(const Node& node, const Group::Member& member, std::size_t operand) {
    const DType compute = node.match()->compute;
    const std::size_t term = read(node, member, operand);
    return cast(stays_wide(node, operand) ? term : cast(term, compute), register_type(compute));
  }

  std::size_t dot(const Node& node, const Group::Member& member) {
    const Value& left = graph_.values[value_of(node, 0)];
    const Value& right = graph_.values[value_of(node, 1)];
    return add({.kind = Kind::kDot,
                .dtype = left.dtype,
                .accesses = {access(node, member, 0), access(node, member, 1)},
                .steps = {left.strides.back(), right.strides[right.strides.size() - 2]},
                .size = left.shape.back()});
  }

  std::size_t compute(const Node& node, const Group::Member& member) {
    const Match& match = *node.match();
    const DType wide = register_type(match.compute);
    std::vector<std::size_t> inputs;
    if (is_factor(match, 0)) inputs.push_back(dot(node, member));
    for (std::size_t operand = 0; operand < match.operands.size(); ++operand) {
      if (!is_factor(match, operand)) inputs.push_back(convert(node, member, operand));
    }
    if (match.row->reduces()) {
      Size count = 1;
      for (std::size_t axis = 0; axis < match.reduced.size(); ++axis) {
        if (match.reduced[axis]) count = count * space_of(graph_, node)[axis];
      }
      if (count != 1) inputs[0] = add({Kind::kReduce, wide, inputs, match.row, match.compute});
      inputs.push_back(cast(integer(count), wide));
    }
    return add({Kind::kFormula, graph_.values[node.results[0]].dtype, inputs, match.row, wide});
  }

  const Graph& graph_;
  const Group& group_;
  const std::vector<const Node*>& fills_;
  Fused fused_;
  Node node_;
  std::unordered_map<ValueId, std::size_t> computed_;
};

}  // namespace

Graph fuse(Graph graph, std::span<const Group> groups) {
  std::vector<const Node*> fills(graph.values.size());
  for (const Node& node : graph.nodes) {
    if (is_fill(node)) fills[node.results[0]] = &node;
  }
  std::vector<bool> needed(graph.values.size());
  for (const ValueId id : graph.outputs) needed[graph.values[id].base] = true;
  std::vector<Node> nodes(groups.size());
  for (std::size_t at = groups.size(); at-- != 0;) {
    Node& first = graph.nodes[groups[at].members[0].node];
    if (first.match() != nullptr) {
      nodes[at] = Fuser(graph, groups[at], fills).run(needed);
      continue;
    }
    for (const ValueId id : first.operands) needed[graph.values[id].base] = true;
    nodes[at] = std::move(first);
  }
  graph.nodes = std::move(nodes);
  return graph;
}

}  // namespace opbridge
