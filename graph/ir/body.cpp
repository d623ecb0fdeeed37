#include "graph/ir/body.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace opbridge {

Body::Body(Sizes domain) {
  fused_.reduced.resize(domain.size());
  fused_.domain = std::move(domain);
}

Point Body::here() const {
  Point point;
  for (const Size& extent : fused_.domain) {
    point.push_back(extent == 1 ? Index() : Index::along(point.size()));
  }
  return point;
}

TermId Body::number(const Attribute& attribute) {
  if (const auto* size = attribute.as<Size>()) return value_of(*size);
  if (const auto* flag = attribute.as<bool>()) return value_of(Size(*flag ? 1 : 0));
  return fused_.add({.kind = Fused::Term::Kind::kReal,
                     .dtype = DType::kFloat64,
                     .real = std::bit_cast<std::uint64_t>(*attribute.as<double>())});
}

TermId Body::value_of(const Index& index, DType dtype) {
  return fused_.add({.kind = Fused::Term::Kind::kIndex, .dtype = dtype, .indices = {index}});
}

TermId Body::cast(TermId term, DType dtype) {
  if (fused_.terms[term].dtype == dtype) return term;
  return fused_.add({Fused::Term::Kind::kCast, dtype, {term}});
}

TermId Body::apply(const Expr& formula, std::vector<TermId> inputs) {
  const DType dtype = fused_.terms[inputs[0]].dtype;
  return fused_.add({Fused::Term::Kind::kFormula, dtype, std::move(inputs), &formula, dtype});
}

Index Body::computed(const Expr& formula, const std::vector<Index>& inputs) {
  std::vector<TermId> terms;
  for (const Index& input : inputs) terms.push_back(value_of(input));
  return Index::of_term(apply(formula, std::move(terms)));
}

Index Body::position(TermId term, const Size& extent, Fused::Term::Check check) {
  return Index::of_term(fused_.add({.kind = Fused::Term::Kind::kPosition,
                                    .dtype = DType::kInt64,
                                    .inputs = {cast(term, DType::kInt64)},
                                    .check = check,
                                    .size = extent}));
}

bool Body::is_never_negative(const Index& index) const {
  Size lowest = index.offset;
  for (std::size_t axis = 0; axis < index.strides.size(); ++axis) {
    const std::optional<std::int64_t> stride = index.strides[axis].constant();
    if (!stride) return false;
    if (*stride < 0) lowest = lowest + (fused_.domain[axis] - 1) * *stride;
  }
  return index.terms.empty() && lowest.is_nonnegative(fused_.domain);
}

TermId Body::where(std::vector<Index> bounds, const std::function<TermId()>& inside,
                   const std::function<TermId()>& otherwise) {
  const auto always_fails = [&](const Index& bound) { return is_never_negative(Size(-1) - bound); };
  if (std::ranges::any_of(bounds, always_fails)) return otherwise();
  std::erase_if(bounds, [&](const Index& bound) { return is_never_negative(bound); });
  if (bounds.empty()) return inside();
  const TermId test = fused_.add(
      {.kind = Fused::Term::Kind::kTest, .dtype = DType::kBool, .indices = std::move(bounds)});
  guards_.push_back(test);
  const TermId yes = inside();
  guards_.pop_back();
  const TermId no = otherwise();
  return fused_.add({Fused::Term::Kind::kChoose, fused_.terms[yes].dtype, {test, yes, no}});
}

TermId Body::load(Fused::Access access, DType dtype) {
  return fused_.add({.dtype = dtype, .inputs = guards_, .accesses = {std::move(access)}});
}

}  // namespace opbridge
