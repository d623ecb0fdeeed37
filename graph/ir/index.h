// An integer that depends on the point at which a kernel is working.
#pragma once

#include <cstddef>
#include <ostream>
#include <utility>
#include <vector>

#include "graph/ir/size.h"

namespace opbridge {

/// A position in a kernel's terms.
using TermId = std::size_t;

/// offset + strides[0] * i0 + strides[1] * i1 + ..., plus multiples of some of the kernel's terms.
/// It is affine if there are none of those.
struct Index {
  Index(Size constant = 0) : offset(std::move(constant)) {}
  /// The point's position along an axis, and an int64 term's value there.
  static Index along(std::size_t axis);
  static Index of_term(TermId term);

  friend Index operator+(Index a, const Index& b);
  friend Index operator*(Index index, const Size& factor);
  friend Index operator-(const Index& a, const Index& b) { return a + b * -1; }
  friend std::ostream& operator<<(std::ostream& out, const Index& index);
  bool operator==(const Index&) const = default;

  Size offset;
  /// By axis. In a kernel there is one for each; before that, the last zeros may be left out.
  Sizes strides;
  std::vector<std::pair<TermId, Size>> terms;
};

/// A position in a tensor, by its axes.
using Point = std::vector<Index>;

}  // namespace opbridge
