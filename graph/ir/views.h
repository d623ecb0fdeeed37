// Views as keys, and as maps from their own points to those of their bases.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "graph/ir/graph.h"

namespace opbridge {

/// Equal for two values that show the same elements in the same way.
struct ViewKey {
  explicit ViewKey(const Value& value)
      : base(value.base),
        dtype(value.dtype),
        offset(value.offset),
        shape(value.shape),
        strides(value.strides) {}

  struct Hash {
    std::size_t operator()(const ViewKey& key) const;
  };

  bool operator==(const ViewKey&) const = default;

  ValueId base;
  DType dtype;
  Size offset;
  Sizes shape;
  Sizes strides;
};

/// The offset of an element from the start of the value's base. The value is broadcast, as in
/// Body::read.
[[nodiscard]] Index address_of(const Value& value, const Point& at);

/// Where a view lies along the axes of its base.
///
///     base[6, 8], view base[1:, ::2].t()     (i, j) is (1 + j, 2 * i)
///     base[6, 8], view base.flatten()        none: one axis runs through two
class Placement {
 public:
  /// Empty unless it is sure that each of the view's axes keeps within one axis of the base.
  static std::optional<Placement> of(const Value& view, const Value& base);

  /// For a point of the view, which is broadcast.
  [[nodiscard]] Point in_base(const Point& at) const;

 private:
  struct Step {
    std::size_t base_axis = 0;
    Size length;
  };

  /// By the base's axes, and by the view's.
  Sizes start_;
  std::vector<Step> steps_;
};

}  // namespace opbridge
