#include "graph/ir/index.h"

#include <algorithm>

namespace opbridge {

Index Index::along(std::size_t axis) {
  Index index;
  index.strides.resize(axis);
  index.strides.emplace_back(1);
  return index;
}

Index Index::of_term(TermId term) {
  Index index;
  index.terms.emplace_back(term, 1);
  return index;
}

Index operator+(Index a, const Index& b) {
  a.offset = a.offset + b.offset;
  a.strides.resize(std::max(a.strides.size(), b.strides.size()));
  for (std::size_t axis = 0; axis < b.strides.size(); ++axis) {
    if (b.strides[axis] != 0) a.strides[axis] = a.strides[axis] + b.strides[axis];
  }
  a.terms.insert(a.terms.end(), b.terms.begin(), b.terms.end());
  return a;
}

Index operator*(Index index, const Size& factor) {
  if (factor == 0) return {};
  index.offset = index.offset * factor;
  for (Size& stride : index.strides) stride = stride * factor;
  for (auto& [term, multiple] : index.terms) multiple = multiple * factor;
  return index;
}

std::ostream& operator<<(std::ostream& out, const Index& index) {
  out << index.offset;
  for (std::size_t axis = 0; axis < index.strides.size(); ++axis) {
    if (index.strides[axis] != 0) out << " + (" << index.strides[axis] << ")*i" << axis;
  }
  for (const auto& [term, multiple] : index.terms) out << " + (" << multiple << ")*t" << term;
  return out;
}

}  // namespace opbridge
