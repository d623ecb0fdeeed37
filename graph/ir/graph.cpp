#include "graph/ir/graph.h"

#include <algorithm>
#include <numeric>

#include "graph/bundle/limits.h"
#include "kernels/base/error.h"

namespace opbridge {

std::size_t Node::add_operand(ValueId id) {
  const auto at = static_cast<std::size_t>(std::ranges::find(operands, id) - operands.begin());
  if (at == operands.size()) operands.push_back(id);
  return at;
}

bool Graph::is_written(ValueId id) const {
  return std::ranges::any_of(writes, [&](std::size_t at) { return arguments[at].value == id; });
}

ValueId Graph::add(DType dtype, Sizes shape, Sizes strides) {
  const auto id = static_cast<ValueId>(values.size());
  values.push_back({dtype, std::move(shape), std::move(strides), id});
  return id;
}

std::optional<std::vector<std::int64_t>> dense_order(const Value& value) {
  std::vector<std::int64_t> order(value.shape.size());
  std::iota(order.begin(), order.end(), 0);
  // An axis of one element goes inside another with its stride, as it does in a contiguous tensor.
  std::ranges::stable_sort(order, std::greater<>(), [&](std::int64_t axis) {
    return std::pair(value.strides[axis].typical(), value.shape[axis] != 1);
  });
  if (product(value.shape) == 0) return order;
  Size stride = 1;
  for (std::size_t at = order.size(); at-- != 0;) {
    const Size& extent = value.shape[order[at]];
    if (extent != 1 && value.strides[order[at]] != stride) return std::nullopt;
    stride = stride * extent;
  }
  return order;
}

Sizes contiguous_strides(const Sizes& shape) {
  Sizes strides(shape.size(), 1);
  for (std::size_t axis = shape.size(); axis > 1; --axis) {
    strides[axis - 2] = strides[axis - 1] * (shape[axis - 1] == 0 ? 1 : shape[axis - 1]);
  }
  return strides;
}

std::size_t spanned_bytes(const Value& value, const Extents& extents) {
  Size elements = 1;
  for (std::size_t axis = 0; axis < value.shape.size(); ++axis) {
    const std::int64_t extent = value.shape[axis].evaluate(extents);
    if (extent <= 0) return 0;
    elements = elements + Size(extent - 1) * value.strides[axis].evaluate(extents);
  }
  const auto count = static_cast<std::uint64_t>(*elements.constant());
  if (count > limits::kTensorBytes / size_of(value.dtype)) {
    refuse("a tensor of ", count, " elements is past the limit of ", limits::kTensorBytes,
           " bytes.");
  }
  return count * size_of(value.dtype);
}

}  // namespace opbridge
