#include "graph/codegen/loops.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <limits>
#include <numeric>

#include "kernels/base/error.h"

namespace opbridge {
namespace {

using Kind = Fused::Term::Kind;
using Variation = Sweeps::Variation;

/// Stores first.
std::vector<Fused::Access*> accesses_of(Fused& fused) {
  std::vector<Fused::Access*> accesses;
  for (Fused::Store& store : fused.stores) accesses.push_back(&store.access);
  for (Fused::Term& term : fused.terms) {
    for (Fused::Access& access : term.accesses) accesses.push_back(&access);
  }
  return accesses;
}

/// That of the tensor which covers most axes, and then whose innermost axis most others share.
std::vector<std::size_t> axis_order(const std::vector<Fused::Access*>& accesses, std::size_t rank) {
  std::vector<int> votes(rank);
  for (const Fused::Access* access : accesses) {
    if (std::ranges::count(access->strides, Size(0)) != 0) continue;
    for (std::size_t axis = 0; axis < rank; ++axis)
      votes[axis] += access->strides[axis] == 1 ? 1 : 0;
  }
  const Fused::Access* leader = std::ranges::max(accesses, {}, [&](const Fused::Access* access) {
    const auto innermost = std::ranges::find(access->strides, Size(1));
    return std::pair(
        -std::ranges::count(access->strides, Size(0)),
        innermost == access->strides.end() ? 0 : votes[innermost - access->strides.begin()]);
  });
  std::vector<std::size_t> order(rank);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater<>(), [&](std::size_t axis) {
    const Size& stride = leader->strides[axis];
    return stride == 0 ? std::numeric_limits<double>::infinity() : stride.typical();
  });
  return order;
}

bool varies_within_rows(const Fused& fused, const Fused::Access& access) {
  for (std::size_t axis = 0; axis < fused.domain.size(); ++axis) {
    if (fused.reduced[axis] && access.strides[axis] != 0) return true;
  }
  return false;
}

}  // namespace

Fused arrange_loops(Fused fused) {
  const std::vector<Fused::Access*> accesses = accesses_of(fused);
  Sizes domain;
  std::vector<bool> reduced;
  std::vector<Sizes> strides(accesses.size());
  for (const std::size_t axis : axis_order(accesses, fused.domain.size())) {
    bool merges = !domain.empty() && reduced.back() == fused.reduced[axis];
    for (std::size_t at = 0; merges && at < accesses.size(); ++at) {
      merges = strides[at].back() == accesses[at]->strides[axis] * fused.domain[axis];
    }
    if (!merges) {
      domain.emplace_back(1);
      reduced.push_back(fused.reduced[axis]);
      for (Sizes& list : strides) list.emplace_back();
    }
    domain.back() = domain.back() * fused.domain[axis];
    for (std::size_t at = 0; at < accesses.size(); ++at)
      strides[at].back() = accesses[at]->strides[axis];
  }
  if (domain.empty()) {
    domain = {1};
    reduced = {false};
    strides.assign(accesses.size(), {0});
  }
  for (std::size_t at = 0; at < accesses.size(); ++at)
    accesses[at]->strides = std::move(strides[at]);
  fused.domain = std::move(domain);
  fused.reduced = std::move(reduced);
  return fused;
}

Sweeps::Sweeps(const Fused& fused) {
  // With no reduced axis, a row is an element.
  const bool has_rows = std::ranges::count(fused.reduced, true) != 0;
  const auto variation_of = [&](const Fused::Access& access) {
    return !has_rows || varies_within_rows(fused, access) ? Variation::kByElement
                                                          : Variation::kByRow;
  };
  for (const Fused::Term& term : fused.terms) {
    Variation variation = Variation::kNone;
    int level = 0;
    for (const Fused::Access& access : term.accesses) {
      variation = std::max(variation, variation_of(access));
    }
    for (const std::size_t input : term.inputs) {
      variation = std::max(variation, variations[input]);
      level = std::max(level, levels[input]);
    }
    variations.push_back(term.kind == Kind::kReduce ? Variation::kByRow : variation);
    levels.push_back(term.kind == Kind::kReduce ? level + 1 : level);
    count = std::max(count, levels.back());
  }
  for (const Fused::Store& store : fused.stores) {
    stores_elements.push_back(variation_of(store.access) == Variation::kByElement);
    if (stores_elements.back()) count = std::max(count, levels[store.term] + 1);
  }
}

std::vector<std::size_t> Sweeps::reductions(const Fused& fused, int sweep) const {
  std::vector<std::size_t> found;
  for (std::size_t at = 0; at < fused.terms.size(); ++at) {
    if (fused.terms[at].kind == Kind::kReduce && levels[at] == sweep + 1) found.push_back(at);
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

std::int64_t cost_of(const Fused::Term& term) {
  if (term.kind == Kind::kDot) return 2 * term.size.constant().value();
  if (term.kind == Kind::kLoad) return 2;
  if (term.kind == Kind::kReduce) return term.row->cost;
  return term.kind == Kind::kFormula && !term.row->reduces() ? term.row->cost : 0;
}

std::string formula_text(const OpDef& row, std::span<const std::string> inputs,
                         std::string_view constant) {
  const std::vector<std::string_view> names = formula_parameters(row);
  const auto is_in_word = [](char letter) { return std::isalnum(letter) != 0 || letter == '_'; };
  std::string text;
  for (std::string_view rest = row.formula; !rest.empty();) {
    const auto length = std::ranges::find_if_not(rest, is_in_word) - rest.begin();
    const std::string_view word = rest.substr(0, std::max<std::size_t>(length, 1));
    const auto name = std::ranges::find(names, word);
    text += name != names.end() ? inputs[name - names.begin()] : word == "K" ? constant : word;
    rest.remove_prefix(word.size());
  }
  return text;
}

std::string literal(double value) {
  const std::string sign = std::signbit(value) ? "-" : "";
  if (std::isnan(value)) return "__builtin_nan(\"\")";
  if (std::isinf(value)) return sign + "__builtin_huge_val()";
  std::array<char, 32> digits{};
  std::to_chars(digits.data(), digits.data() + digits.size(), std::abs(value),
                std::chars_format::hex);
  return sign + "0x" + digits.data();
}

std::string literal(std::int64_t value) {
  return value == INT64_MIN ? concat("(", value + 1, "L - 1)") : std::to_string(value) + "L";
}

std::string size_text(const Size& size, Sizes& arguments) {
  if (const auto value = size.constant()) return literal(*value);
  const auto position = std::ranges::find(arguments, size) - arguments.begin();
  if (position == std::ssize(arguments)) arguments.push_back(size);
  return concat("n", position);
}

std::string address_text(const Fused::Access& access, Sizes& arguments) {
  std::string text = concat("p", access.tensor);
  for (std::size_t axis = 0; axis < access.strides.size(); ++axis) {
    if (access.strides[axis] == 0) continue;
    text += concat(" + i", axis, " * ", size_text(access.strides[axis], arguments));
  }
  return text;
}

std::vector<DType> tensor_dtypes(const Graph& graph, const Node& node) {
  std::vector<DType> tensors;
  for (const auto* list : {&node.operands, &node.results}) {
    for (const ValueId id : *list) tensors.push_back(graph.values[id].dtype);
  }
  return tensors;
}

std::string identity_of(const Fused::Term& term) {
  const Gathering gathering = term.row->gathering;
  if (gathering == Gathering::kSum) return "0";
  if (gathering == Gathering::kProduct) return "1";
  const bool is_max = gathering == Gathering::kMax;
  if (term.compute == DType::kBool) return is_max ? "0" : "1";
  if (is_inexact(term.dtype))
    return literal(std::numeric_limits<double>::infinity() * (is_max ? -1 : 1));
  if (term.dtype == DType::kInt32) return literal(std::int64_t{is_max ? INT32_MIN : INT32_MAX});
  return literal(is_max ? INT64_MIN : INT64_MAX);
}

}  // namespace opbridge
