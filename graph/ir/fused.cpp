#include "graph/ir/fused.h"

#include <algorithm>
#include <array>
#include <bit>

#include "kernels/base/error.h"

namespace opbridge {

bool Fused::Term::is_number() const {
  if (kind != Kind::kIndex) return kind == Kind::kReal;
  const Index& index = indices[0];
  return index.terms.empty() && std::ranges::count(index.strides, 0) == std::ssize(index.strides);
}

std::vector<TermId> Fused::Term::index_terms() const {
  std::vector<TermId> found;
  const auto add = [&](const Index& index) {
    for (const auto& [term, multiple] : index.terms) found.push_back(term);
  };
  for (const Access& access : accesses) add(access.index);
  std::ranges::for_each(indices, add);
  return found;
}

std::int64_t Fused::Term::cost() const {
  switch (kind) {
    case Kind::kDot:
      return 2 * size.constant().value();
    case Kind::kLoad:
    case Kind::kPosition:
      return 2;
    case Kind::kReduce:
      return reduction == Reduction::kSum ? 3 : 2;
    case Kind::kFormula:
      return formula->cost();
    default:
      return 0;
  }
}

TermId Fused::add(Term term) {
  for (Access& access : term.accesses) access.index.strides.resize(domain.size());
  for (Index& index : term.indices) index.strides.resize(domain.size());
  const auto at = static_cast<TermId>(std::ranges::find(terms, term) - terms.begin());
  if (at == terms.size()) terms.push_back(std::move(term));
  return at;
}

bool Fused::has(Term::Kind kind) const {
  return std::ranges::find(terms, kind, &Term::kind) != terms.end();
}

bool Fused::has_rows() const { return std::ranges::count(reduced, true) != 0; }

void Fused::for_each_index(const std::function<void(Index&)>& visit) {
  for (Store& store : stores) visit(store.access.index);
  for (Term& term : terms) {
    for (Access& access : term.accesses) visit(access.index);
    std::ranges::for_each(term.indices, std::cref(visit));
  }
}

void Fused::drop_unused_terms() {
  std::vector<bool> used = terms_behind_indices();
  for (const Store& store : stores) used[store.term] = true;
  for (TermId at = terms.size(); at-- != 0;) {
    if (!used[at]) continue;
    for (const TermId input : terms[at].inputs) used[input] = true;
  }
  std::vector<TermId> renamed;
  std::vector<Term> kept;
  for (TermId at = 0; at < terms.size(); ++at) {
    renamed.push_back(kept.size());
    if (!used[at]) continue;
    for (TermId& input : kept.emplace_back(std::move(terms[at])).inputs) input = renamed[input];
  }
  terms = std::move(kept);
  for (Store& store : stores) store.term = renamed[store.term];
  for_each_index([&](Index& index) {
    for (auto& [term, multiple] : index.terms) term = renamed[term];
  });
}

std::vector<bool> Fused::terms_behind_indices() const {
  std::vector<bool> behind(terms.size());
  for (const Store& store : stores) {
    for (const auto& [term, multiple] : store.access.index.terms) behind[term] = true;
  }
  for (TermId at = terms.size(); at-- != 0;) {
    for (const TermId part : terms[at].index_terms()) behind[part] = true;
    if (!behind[at]) continue;
    for (const TermId input : terms[at].inputs) behind[input] = true;
  }
  return behind;
}

namespace {

void print_formula(std::ostream& out, const Expr& part, const std::vector<TermId>& inputs) {
  if (part.primitive() == Primitive::kOperand) out << "t" << inputs[part.position()];
  if (part.primitive() == Primitive::kConstant) out << part.number();
  if (part.inputs().empty()) return;
  out << "(" << info_of(part.primitive()).spelling;
  for (const Expr& input : part.inputs()) print_formula(out << " ", input, inputs);
  out << ")";
}

void print_term(std::ostream& out, const Fused::Term& term) {
  constexpr std::array kNames{"load", "index", "real",   "cast",     "",       "reduce",
                              "dot",  "test",  "choose", "position", "divisor"};
  if (term.kind == Fused::Term::Kind::kFormula)
    return print_formula(out, *term.formula, term.inputs);
  out << kNames.at(static_cast<std::size_t>(term.kind));
  if (term.kind == Fused::Term::Kind::kReduce) {
    out << std::array{" sum", " product", " max", " min"}.at(
        static_cast<std::size_t>(term.reduction));
  }
  if (term.kind == Fused::Term::Kind::kReal) out << " " << std::bit_cast<double>(term.real);
  for (const Fused::Access& access : term.accesses) {
    out << " $" << access.tensor << "[" << access.index << "]";
  }
  for (const Index& index : term.indices) out << " [" << index << "]";
  for (const TermId input : term.inputs) out << " t" << input;
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const Fused& fused) {
  out << "    over [" << join(fused.domain) << "], reducing [" << join(fused.reduced) << "]\n";
  for (TermId at = 0; at < fused.terms.size(); ++at) {
    print_term(out << "    t" << at << ": " << name_of(fused.terms[at].dtype) << " = ",
               fused.terms[at]);
    out << "\n";
  }
  for (const Fused::Store& store : fused.stores) {
    out << "    $" << store.access.tensor << "[" << store.access.index << "] "
        << (store.block_stride ? "+= t" : "= t") << store.term << "\n";
  }
  return out;
}

}  // namespace opbridge
