#include "graph/ir/views.h"

#include <algorithm>

namespace opbridge {

std::size_t ViewKey::Hash::operator()(const ViewKey& key) const {
  std::size_t sum = key.base * std::size_t{31} + key.offset.hash();
  for (const Sizes* sizes : {&key.shape, &key.strides}) {
    for (const Size& size : *sizes) sum = sum * 31 + size.hash();
  }
  return sum;
}

Index address_of(const Value& value, const Point& at) {
  Index address = value.offset;
  for (std::size_t back = 1; back <= value.shape.size(); ++back) {
    if (value.shape.end()[-back] == 1) continue;
    address = std::move(address) + at.end()[-back] * value.strides.end()[-back];
  }
  return address;
}

std::optional<Placement> Placement::of(const Value& view, const Value& base) {
  std::optional<std::vector<std::int64_t>> order = dense_order(base);
  if (!order || view.dtype != base.dtype) return std::nullopt;
  std::erase_if(*order, [&](std::int64_t axis) { return base.shape[axis] == 1; });

  Placement placement;
  placement.start_.resize(base.shape.size());
  Size rest = view.offset;
  for (const std::int64_t axis : *order) {
    Size& start = placement.start_[axis] = rest.quotient_by(base.strides[axis]);
    if ((rest - start * base.strides[axis]).typical() < 0) start = start - 1;
    rest = rest - start * base.strides[axis];
  }
  if (rest != 0) return std::nullopt;

  Sizes last = placement.start_;
  for (std::size_t own = 0; own < view.shape.size(); ++own) {
    Step& step = placement.steps_.emplace_back();
    const Size& stride = view.strides[own];
    if (view.shape[own] == 1 || stride == 0) continue;
    const auto outermost = std::ranges::find_if(*order, [&](std::int64_t axis) {
      return stride.quotient_by(base.strides[axis]) * base.strides[axis] == stride;
    });
    if (outermost == order->end()) return std::nullopt;
    step = {static_cast<std::size_t>(*outermost), stride.quotient_by(base.strides[*outermost])};
    if (!step.length.is_nonnegative()) return std::nullopt;
    last[step.base_axis] = last[step.base_axis] + step.length * (view.shape[own] - 1);
  }

  // A view that is read has elements, and then so does its base.
  Sizes positive = base.shape;
  positive.insert(positive.end(), view.shape.begin(), view.shape.end());
  const bool is_inside = std::ranges::all_of(*order, [&](std::int64_t axis) {
    return placement.start_[axis].is_nonnegative(positive) &&
           (base.shape[axis] - 1 - last[axis]).is_nonnegative(positive);
  });
  return is_inside ? std::optional(std::move(placement)) : std::nullopt;
}

Point Placement::in_base(const Point& at) const {
  Point point(start_.begin(), start_.end());
  for (std::size_t back = 1; back <= steps_.size(); ++back) {
    const Step& step = steps_.end()[-back];
    if (step.length == 0) continue;
    point[step.base_axis] = point[step.base_axis] + at.end()[-back] * step.length;
  }
  return point;
}

}  // namespace opbridge
