#include "graph/codegen/cuda/cuda_terms.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "kernels/base/error.h"

namespace opbridge {

CudaTerms::CudaTerms(const Fused& fused, const Sweeps& sweeps, std::int64_t width, SizeNames& sizes,
                     Code& code)
    : fused_(fused), sweeps_(sweeps), width_(width), sizes_(sizes), code_(code) {
  const std::vector<bool> behind_indices = fused.terms_behind_indices();
  const auto is_steady = [&](TermId test) {
    return changes_only_at(width, fused.terms[test], sweeps);
  };
  for (TermId at = 0; at < fused.terms.size(); ++at) {
    const Fused::Term& term = fused.terms[at];
    if (term.kind == Fused::Term::Kind::kLoad &&
        sweeps.variations[at] == Sweeps::Variation::kByElement && !behind_indices[at] &&
        sweeps.is_strided(term.accesses[0].index) && std::ranges::all_of(term.inputs, is_steady)) {
      item_loads.push_back(at);
    }
  }
}

std::string CudaTerms::converter(DType dtype) {
  return dtype == DType::kBool ? "truth" : concat("cast<", memory_type(dtype), ">");
}

std::string CudaTerms::real(double value) {
  if (std::isfinite(value)) return literal(value);
  return concat("real_from_bits(", literal(std::bit_cast<std::int64_t>(value)), ")");
}

std::string CudaTerms::index(const Index& index, Scope& scope) {
  return sizes_.index(index, [&](TermId term) { return need(term, scope); });
}

std::string CudaTerms::address(const Fused::Access& access, Scope& scope) {
  return sizes_.address(access, [&](TermId term) { return need(term, scope); });
}

std::string CudaTerms::item_at(const Fused::Access& access, Scope& scope) {
  const std::string first = address(access, scope);
  return concat(first, ", ", sizes_.size(access.index.strides.back()), ", count");
}

std::string CudaTerms::guarded(const Fused::Term& load, const std::string& value, Scope& scope) {
  std::vector<std::string> tests;
  for (const TermId test : load.inputs) tests.push_back(need(test, scope));
  return zero_unless(tests, value);
}

std::string CudaTerms::load_item(TermId term, Scope& scope) {
  const Fused::Term& load = fused_.terms[term];
  return guarded(load, concat("load<", width_, ">(", item_at(load.accesses[0], scope), ")"), scope);
}

std::string CudaTerms::need(TermId term, Scope& scope) {
  if (sweeps_.variations[term] == Sweeps::Variation::kByRow) return concat("r", term);
  if (scope.insert(term).second) {
    const std::string value = compute(term, scope);
    code_.line("const auto t", term, " = ", value, ";");
  }
  return concat("t", term);
}

std::string CudaTerms::compute(TermId id, Scope& scope) {
  using enum Fused::Term::Kind;
  const Fused::Term& term = fused_.terms[id];
  if (term.kind == kReduce) return concat("a", id);
  if (std::ranges::binary_search(item_loads, id))
    return concat("widen(l", id, holds_items ? "[step]" : "", ".at[lane])");
  if (term.kind == kLoad)
    return guarded(term, concat("widen(*(", address(term.accesses[0], scope), "))"), scope);

  std::vector<std::string> parts;
  for (const TermId input : term.inputs) parts.push_back(need(input, scope));
  for (const Index& each : term.indices) parts.push_back(index(each, scope));
  for (std::size_t at = 0; at < term.accesses.size(); ++at) {
    parts.push_back(address(term.accesses[at], scope));
    parts.push_back(sizes_.size(term.steps[at]));
  }
  const auto constant = [&](double value) {
    return concat(converter(term.compute), "(", real(value), ")");
  };
  switch (term.kind) {
    case kReal:
      return real(std::bit_cast<double>(term.real));
    case kFormula:
      return concat(converter(term.dtype), "(",
                    formula_text(*term.formula, parts, constant, concat("t", id), code_), ")");
    case kDot:
      return concat("dot<", term.size, ">(", join(parts), ")");
    case kTest:
      return join(parts, " >= 0 && ") + " >= 0";
    case kChoose:
      return concat(parts[0], " ? ", parts[1], " : ", parts[2]);
    case kPosition:
      return concat("position<", term.check == Fused::Term::Check::kFromEitherEnd, ">(", parts[0],
                    ", ", sizes_.size(term.size), ")");
    default:
      return concat(converter(term.dtype), "(", parts[0], ")");
  }
}

}  // namespace opbridge
