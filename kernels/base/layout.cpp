#include "kernels/base/layout.h"

namespace opbridge {
namespace {

/// The bytes from the first element to the end of the last, along the axes whose stride in bytes is
/// not a multiple of `period`. With a period of 0, along all axes.
std::int64_t reach(const Layout& layout, std::int64_t period) {
  std::int64_t bytes = layout.element_bytes;
  for (std::size_t axis = 0; axis < layout.sizes.size(); ++axis) {
    if (layout.sizes[axis] == 1) continue;
    const std::int64_t stride = layout.strides[axis] * layout.element_bytes;
    if (period == 0 || stride % period != 0) bytes += (layout.sizes[axis] - 1) * stride;
  }
  return bytes;
}

/// Whether, modulo one of `a`'s strides, the two cover different addresses.
bool interleave(const Layout& a, const Layout& b, std::int64_t distance) {
  for (std::size_t axis = 0; axis < a.sizes.size(); ++axis) {
    if (a.sizes[axis] == 1 || a.strides[axis] == 0) continue;
    const std::int64_t period = a.strides[axis] * a.element_bytes;
    const std::int64_t phase = (distance % period + period) % period;
    if (reach(a, period) <= phase && phase + reach(b, period) <= period) return true;
  }
  return false;
}

}  // namespace

std::int64_t bytes_spanned(const Layout& layout) { return reach(layout, 0); }

bool may_overlap(const Layout& a, const Layout& b) {
  const std::int64_t distance =
      reinterpret_cast<std::intptr_t>(b.data) - reinterpret_cast<std::intptr_t>(a.data);
  if (distance >= reach(a, 0) || -distance >= reach(b, 0)) return false;
  return !interleave(a, b, distance) && !interleave(b, a, -distance);
}

bool may_overlap_itself(const Layout& layout) {
  for (std::size_t axis = 0; axis < layout.sizes.size(); ++axis) {
    if (layout.sizes[axis] == 1) continue;
    // A step along this axis must clear all that the axes with smaller strides cover.
    std::int64_t covered = 1;
    for (std::size_t other = 0; other < layout.sizes.size(); ++other) {
      if (other == axis || layout.strides[other] > layout.strides[axis]) continue;
      covered += (layout.sizes[other] - 1) * layout.strides[other];
    }
    if (layout.strides[axis] < covered) return true;
  }
  return false;
}

std::optional<std::int64_t> flat_stride(std::span<const std::int64_t> sizes,
                                        std::span<const std::int64_t> strides) {
  std::int64_t stride = 1;
  std::int64_t count = 1;
  for (std::size_t axis = sizes.size(); axis-- > 0;) {
    if (sizes[axis] == 1) continue;
    if (count == 1) stride = strides[axis];
    if (strides[axis] != stride * count) return std::nullopt;
    count *= sizes[axis];
  }
  return stride;
}

}  // namespace opbridge
