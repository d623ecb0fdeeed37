#include "graph/codegen/cpu/cpu_schedule.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "kernels/base/error.h"

namespace opbridge {
namespace {

using Kind = Fused::Term::Kind;

/// A value that costs this much is held for the next sweep, rather than computed again.
constexpr std::int64_t kWorthHolding = 12;

/// Bounds on how much an integer changes from one lane to the next.
struct Slope {
  double low = -HUGE_VAL;
  double high = HUGE_VAL;

  Slope operator+(const Slope& other) const { return {low + other.low, high + other.high}; }
  Slope operator-() const { return {-high, -low}; }
  /// Takes in both.
  Slope operator|(const Slope& other) const {
    return {std::min(low, other.low), std::max(high, other.high)};
  }
  [[nodiscard]] bool is_flat() const { return low == 0 && high == 0; }
};

Slope slope_of(const CpuSchedule& schedule, TermId id);

Slope slope_of(const CpuSchedule& schedule, const Index& index) {
  const std::optional<std::int64_t> stride = index.strides.back().constant();
  if (!stride) return {};
  Slope sum{static_cast<double>(*stride), static_cast<double>(*stride)};
  for (const auto& [term, multiple] : index.terms) {
    if (!schedule.is_uniform(term)) sum = multiple == 1 ? sum + slope_of(schedule, term) : Slope();
  }
  return sum;
}

Slope slope_of(const Expr& formula, const std::vector<Slope>& operands) {
  const auto input = [&](std::size_t at) { return slope_of(formula.inputs()[at], operands); };
  switch (formula.primitive()) {
    case Primitive::kOperand:
      return operands[formula.position()];
    case Primitive::kConstant:
      return {0, 0};
    case Primitive::kSubtract:
      return input(0) + -input(1);
    case Primitive::kAbs:
      return input(0) | -input(0);
    case Primitive::kMaximum:
    case Primitive::kMinimum:
      return input(0) | input(1);
    case Primitive::kFmod:
      return input(0).low >= 0 && input(1).is_flat() ? Slope{-HUGE_VAL, input(0).high} : Slope();
    default:
      return {};
  }
}

Slope slope_of(const CpuSchedule& schedule, TermId id) {
  const Fused::Term& term = schedule.fused.terms[id];
  if (schedule.is_uniform(id)) return {0, 0};
  if (term.kind == Kind::kIndex) return slope_of(schedule, term.indices[0]);
  if (term.kind != Kind::kFormula) return {};
  std::vector<Slope> operands;
  for (const TermId input : term.inputs) operands.push_back(slope_of(schedule, input));
  return slope_of(*term.formula, operands);
}

}  // namespace

CpuSchedule::CpuSchedule(const Fused& work, int vector_bytes)
    : fused(arrange_loops(work)),
      sweeps(fused),
      inner(fused.domain.size() - 1),
      is_tiled(!fused.reduced.back()),
      forms(fused.terms.size()) {
  find_cutting_tests();
  choose_forms();
  choose_lanes(vector_bytes);
  choose_items();
  if (!is_tiled) choose_held_values();
  if (is_tiled || sweeps.count > 1) choose_read_ahead();
  cost = 2 * std::ssize(fused.stores);
  for (TermId at = 0; at < forms.size(); ++at) cost += cost_of(at);
}

bool CpuSchedule::is_steady(TermId test) const {
  return is_uniform(test) || std::ranges::binary_search(cutting_tests, test);
}

bool CpuSchedule::never_leaps(const Index& address) const {
  return slope_of(*this, address).high <= 1;
}

std::vector<TermId> CpuSchedule::vector_inputs(TermId id) const {
  const Fused::Term& term = fused.terms[id];
  const bool casts_number = term.kind == Kind::kCast && fused.terms[term.inputs[0]].is_number();
  if (forms[id] != Form::kVector || term.kind == Kind::kLoad || casts_number) return {};
  const bool skips_test = term.kind == Kind::kChoose && is_steady(term.inputs[0]);
  return {term.inputs.begin() + (skips_test ? 1 : 0), term.inputs.end()};
}

void CpuSchedule::find_cutting_tests() {
  for (TermId at = 0; at < fused.terms.size(); ++at) {
    const Fused::Term& term = fused.terms[at];
    // A tile's arrays need the same cuts at each step along the reduced axes.
    const bool moves = is_tiled && (sweeps.axes[at] & sweeps.reduced_axes) != 0;
    if (term.kind == Kind::kTest && !is_uniform(at) && term.index_terms().empty() && !moves) {
      cutting_tests.push_back(at);
    }
  }
}

void CpuSchedule::choose_forms() {
  const auto is_long = [&](TermId at) {
    return fused.terms[at].dtype == DType::kInt64 && !fused.terms[at].is_number();
  };
  std::vector<bool> needs_vectors;
  for (const Fused::Term& term : fused.terms) {
    needs_vectors.push_back(
        term.kind == Kind::kReduce || term.kind == Kind::kDot ||
        std::ranges::any_of(term.inputs, [&](TermId at) { return needs_vectors[at]; }));
  }
  for (const Fused::Store& store : fused.stores) forms[store.term] = Form::kVector;
  for (TermId at = forms.size(); at-- != 0;) {
    if (forms[at] == Form::kUnused) continue;
    const Fused::Term& term = fused.terms[at];
    const bool is_strided_load =
        term.kind == Kind::kLoad && sweeps.is_strided(term.accesses[0].index) &&
        std::ranges::all_of(term.inputs, [&](TermId test) { return is_steady(test); });
    if (is_uniform(at) && !needs_vectors[at] &&
        (is_long(at) || std::ranges::any_of(term.inputs, is_long))) {
      forms[at] = Form::kScalar;
    } else if ((term.kind == Kind::kLoad && !is_strided_load) || term.kind == Kind::kTest ||
               (term.kind == Kind::kIndex && !sweeps.is_strided(term.indices[0]))) {
      forms[at] = Form::kEachLane;
    }
    for (const TermId input : vector_inputs(at)) forms[input] = Form::kVector;
  }
}

void CpuSchedule::choose_lanes(int vector_bytes) {
  bool is_wide = false;
  for (TermId at = 0; at < forms.size(); ++at) {
    const Fused::Term& term = fused.terms[at];
    is_wide |= forms[at] != Form::kUnused && size_of(term.dtype) == 8;
    is_wide |= forms[at] == Form::kVector && size_of(term.compute) == 8;
  }
  lanes = vector_bytes / (is_wide ? 8 : 4);
  for (const TermId test : cutting_tests) {
    if (!changes_only_at(lanes, fused.terms[test], sweeps))
      extra_vectors += std::ssize(fused.terms[test].indices);
  }
}

void CpuSchedule::choose_items() {
  for (std::size_t axis = 0; axis < fused.domain.size(); ++axis) {
    if (fused.reduced[axis]) {
      row_size = row_size * fused.domain[axis];
    } else if (axis != inner) {
      counters.push_back({concat("i", axis), fused.domain[axis]});
    }
  }
  if (is_tiled) {
    tile = lanes * (row_size == 1 ? 64 : fused.domain.back().typical() > 256 ? 16 : 4);
    // A matmul's points are so costly that threads must share even a short axis.
    if (row_size == 1 && fused.has(Kind::kDot)) tile = 4 * lanes;
    counters.push_back({"tile", pieces_of(fused.domain.back(), tile)});
  }
  is_shared = counters.empty() && sweeps.count == 1 && row_size.typical() > 1000 &&
              std::ranges::count(sweeps.levels, 1) != 0;
  if (is_shared) counters.push_back({"share", kShares});
  is_serial = std::ranges::any_of(fused.stores, [&](const Fused::Store& store) {
    const Index& address = store.access.index;
    return !address.terms.empty() && (sweeps.axes_of_terms(address) != 0 ||
                                      (sweeps.axes[store.term] & ~sweeps.axes_of(address)) != 0);
  });
}

std::int64_t CpuSchedule::cost_of(TermId term) const {
  if (forms[term] == Form::kEachLane) return 4 * lanes;
  return forms[term] == Form::kVector ? fused.terms[term].cost() : 0;
}

void CpuSchedule::choose_read_ahead() {
  // The axis that moves next: a kept one after a row, and a reduced one after a tile's piece.
  const auto next_axis = std::find(fused.reduced.rbegin(), fused.reduced.rend(), is_tiled);
  if (next_axis == fused.reduced.rend() || product(fused.domain).typical() < kCachedElements ||
      (is_tiled ? fused.domain.back().typical() <= 256
                : row_size.typical() > kCachedElements / 2)) {
    return;
  }
  const auto axis = fused.reduced.rend() - next_axis - 1;
  const auto add = [&](Fused::Access next) {
    const Sizes& strides = next.index.strides;
    if (!next.index.terms.empty() || strides.back() != 1 || strides[axis] == 0) return;
    next.index.offset = next.index.offset + strides[axis] * (is_tiled ? 2 : 1);
    read_ahead.push_back(std::move(next));
  };
  for (const Fused::Term& term : fused.terms) {
    if (term.kind == Kind::kLoad) add(term.accesses[0]);
  }
  for (const Fused::Store& store : fused.stores) {
    if (is_tiled) add(store.access);
  }
}

void CpuSchedule::choose_held_values() {
  std::vector<std::int64_t> costs;
  for (TermId at = 0; at < forms.size(); ++at) {
    std::int64_t most = 0;
    for (const TermId input : vector_inputs(at)) most = std::max(most, costs[input]);
    costs.push_back(sweeps.variations[at] == Sweeps::Variation::kByElement ? most + cost_of(at)
                                                                           : 0);
  }
  std::map<TermId, int> first_sweep;
  for (int sweep = 0; sweep < sweeps.count; ++sweep) {
    std::vector<TermId> wanted;
    for (const TermId at : sweeps.reductions(fused, sweep))
      wanted.push_back(fused.terms[at].inputs[0]);
    for (const Fused::Store* store : sweeps.stores(fused, true)) {
      if (sweep + 1 == sweeps.count) wanted.push_back(store->term);
    }
    for (std::set<TermId> seen; !wanted.empty();) {
      const TermId at = wanted.back();
      wanted.pop_back();
      if (costs[at] < kWorthHolding || !seen.insert(at).second) continue;
      if (const auto [first, is_new] = first_sweep.emplace(at, sweep); !is_new) {
        held.insert(*first);
        continue;
      }
      for (const TermId input : vector_inputs(at)) wanted.push_back(input);
    }
  }
}

}  // namespace opbridge
