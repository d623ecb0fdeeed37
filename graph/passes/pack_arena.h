// The packing problem behind plan_memory.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace opbridge {

/// Needed from step `first` to step `last`, both included.
struct Lifetime {
  std::size_t bytes = 0;
  std::size_t first = 0;
  std::size_t last = 0;
};

struct Packing {
  std::vector<std::size_t> offsets;
  std::size_t bytes = 0;
  /// The most that is needed at one step, which no packing can beat.
  std::size_t peak_bytes = 0;
};

/// Two buffers overlap only if their lifetimes do not. Each offset is a sum of buffers' sizes.
[[nodiscard]] Packing pack_arena(std::span<const Lifetime> buffers);

}  // namespace opbridge
