// Questions about the memory that strided tensors cover.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

namespace opbridge {

/// A tensor with at least one element. Strides are in elements, and are not negative.
struct Layout {
  const void* data = nullptr;
  std::int64_t element_bytes = 1;
  std::span<const std::int64_t> sizes;
  std::span<const std::int64_t> strides;
};

/// From the first element to the end of the last.
[[nodiscard]] std::int64_t bytes_spanned(const Layout& layout);

/// False only if no byte belongs to both. It sees that slices of one tensor, such as two columns,
/// interleave without touching.
[[nodiscard]] bool may_overlap(const Layout& a, const Layout& b);

/// False only if every element has an address of its own.
[[nodiscard]] bool may_overlap_itself(const Layout& layout);

/// The stride of one axis that visits the same elements in the same order, if there is one.
[[nodiscard]] std::optional<std::int64_t> flat_stride(std::span<const std::int64_t> sizes,
                                                      std::span<const std::int64_t> strides);

}  // namespace opbridge
