#include "graph/codegen/loops.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

namespace opbridge {
namespace {

/// That of the tensor which covers most axes, and then whose innermost axis most others share.
std::vector<std::size_t> axis_order(const Fused& fused) {
  std::vector<const Sizes*> tensors;
  for (const Fused::Store& store : fused.stores) tensors.push_back(&store.access.index.strides);
  for (const Fused::Term& term : fused.terms) {
    for (const Fused::Access& access : term.accesses) tensors.push_back(&access.index.strides);
  }
  std::vector<int> votes(fused.domain.size());
  for (const Sizes* strides : tensors) {
    if (std::ranges::count(*strides, 0) != 0) continue;
    for (std::size_t axis = 0; axis < votes.size(); ++axis)
      votes[axis] += (*strides)[axis] == 1 ? 1 : 0;
  }
  const Sizes& leader = *std::ranges::max(tensors, {}, [&](const Sizes* strides) {
    const auto innermost = std::ranges::find(*strides, 1);
    return std::pair(-std::ranges::count(*strides, 0),
                     innermost == strides->end() ? 0 : votes[innermost - strides->begin()]);
  });
  std::vector<std::size_t> order(votes.size());
  std::iota(order.begin(), order.end(), 0);
  std::erase_if(order, [&](std::size_t axis) { return fused.domain[axis] == 1; });
  std::ranges::stable_sort(order, std::greater<>(), [&](std::size_t axis) {
    // Partial sums are made row by row.
    const bool must_be_outside = fused.rows_per_block != 0 && !fused.reduced[axis];
    return std::pair(must_be_outside, leader[axis] == 0 ? std::numeric_limits<double>::infinity()
                                                        : std::abs(leader[axis].typical()));
  });
  return order;
}

}  // namespace

Fused arrange_loops(Fused fused) {
  std::vector<Index*> indices;
  fused.for_each_index([&](Index& index) { indices.push_back(&index); });
  Sizes domain;
  std::vector<bool> reduced;
  std::vector<Sizes> strides(indices.size());
  for (const std::size_t axis : axis_order(fused)) {
    bool merges = !domain.empty() && reduced.back() == fused.reduced[axis];
    for (std::size_t at = 0; merges && at < indices.size(); ++at) {
      merges = strides[at].back() == indices[at]->strides[axis] * fused.domain[axis];
    }
    if (!merges) {
      domain.emplace_back(1);
      reduced.push_back(fused.reduced[axis]);
      for (Sizes& list : strides) list.emplace_back();
    }
    domain.back() = domain.back() * fused.domain[axis];
    for (std::size_t at = 0; at < indices.size(); ++at)
      strides[at].back() = indices[at]->strides[axis];
  }
  if (domain.empty()) {
    domain = {1};
    reduced = {false};
    strides.assign(indices.size(), {0});
  }
  for (std::size_t at = 0; at < indices.size(); ++at) indices[at]->strides = std::move(strides[at]);
  fused.domain = std::move(domain);
  fused.reduced = std::move(reduced);
  return fused;
}

Sweeps::Sweeps(const Fused& fused) : last_axis(AxisSet{1} << (fused.domain.size() - 1)) {
  for (std::size_t axis = 0; axis < fused.domain.size(); ++axis) {
    if (fused.reduced[axis]) reduced_axes |= AxisSet{1} << axis;
  }
  // With no reduced axis, a row is an element.
  const auto is_by_element = [&](AxisSet set) {
    return reduced_axes == 0 || (set & reduced_axes) != 0;
  };
  for (const Fused::Term& term : fused.terms) {
    AxisSet set = 0;
    bool varies = !term.accesses.empty() || (!term.indices.empty() && !term.is_number());
    int level = 0;
    for (const Fused::Access& access : term.accesses) set |= axes_of(access.index);
    for (const Index& index : term.indices) set |= axes_of(index);
    for (const TermId input : term.inputs) {
      set |= axes[input];
      varies |= variations[input] != Variation::kNone;
      level = std::max(level, levels[input]);
    }
    const bool reduces = term.kind == Fused::Term::Kind::kReduce;
    axes.push_back(reduces ? set & ~reduced_axes : set);
    variations.push_back(!varies && !reduces          ? Variation::kNone
                         : is_by_element(axes.back()) ? Variation::kByElement
                                                      : Variation::kByRow);
    levels.push_back(reduces ? level + 1 : level);
    count = std::max(count, levels.back());
  }
  for (const Fused::Store& store : fused.stores) {
    stores_elements.push_back(is_by_element(axes_of(store.access.index) | axes[store.term]));
    if (stores_elements.back()) count = std::max(count, levels[store.term] + 1);
  }
}

AxisSet Sweeps::axes_of_terms(const Index& index) const {
  AxisSet set = 0;
  for (const auto& [term, multiple] : index.terms) set |= axes[term];
  return set;
}

AxisSet Sweeps::axes_of(const Index& index) const {
  AxisSet set = axes_of_terms(index);
  for (std::size_t axis = 0; axis < index.strides.size(); ++axis) {
    if (index.strides[axis] != 0) set |= AxisSet{1} << axis;
  }
  return set;
}

std::vector<TermId> Sweeps::reductions(const Fused& fused, int sweep) const {
  std::vector<TermId> found;
  for (TermId at = 0; at < fused.terms.size(); ++at) {
    if (fused.terms[at].kind == Fused::Term::Kind::kReduce && levels[at] == sweep + 1)
      found.push_back(at);
  }
  return found;
}

std::vector<const Fused::Store*> Sweeps::stores(const Fused& fused, bool of_elements) const {
  std::vector<const Fused::Store*> found;
  for (std::size_t at = 0; at < fused.stores.size(); ++at) {
    if (stores_elements[at] == of_elements) found.push_back(&fused.stores[at]);
  }
  return found;
}

bool changes_only_at(std::int64_t width, const Fused::Term& test, const Sweeps& sweeps) {
  const auto is_multiple = [&](const Size& size) {
    return size.quotient_by(width) * width == size;
  };
  return std::ranges::all_of(test.indices, [&](const Index& bound) {
    if ((sweeps.axes_of(bound) & sweeps.last_axis) == 0) return true;
    const Size& step = bound.strides.back();
    return bound.terms.empty() && (step == 1 || step == -1) &&
           is_multiple(step == 1 ? bound.offset : bound.offset + 1) &&
           std::all_of(bound.strides.begin(), bound.strides.end() - 1, is_multiple);
  });
}

std::vector<DType> tensor_dtypes(const Graph& graph, const Node& node) {
  std::vector<DType> tensors;
  for (const auto* list : {&node.operands, &node.results}) {
    for (const ValueId id : *list) tensors.push_back(graph.values[id].dtype);
  }
  return tensors;
}

}  // namespace opbridge
