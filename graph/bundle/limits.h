// The largest inputs that the readers accept. docs/formats.md lists them for users.
#pragma once

#include <cstddef>
#include <cstdint>

namespace opbridge::limits {

inline constexpr std::size_t kGraphTextBytes = std::size_t{1} << 28;
inline constexpr std::size_t kJsonDepth = 32;
/// Of nodes, values, tensors, records, sections or anything else in one list.
inline constexpr std::size_t kListItems = std::size_t{1} << 20;
inline constexpr std::size_t kNameBytes = std::size_t{1} << 16;
inline constexpr std::size_t kRank = 32;
/// Of a stride, a dilation, a padding, a pooling's size or a layout's block, in an offloaded
/// region.
inline constexpr std::int64_t kWindowSetting = std::int64_t{1} << 19;
/// Of one tensor, and of all of a graph's pools together.
inline constexpr std::uint64_t kTensorBytes = std::uint64_t{1} << 42;

}  // namespace opbridge::limits
