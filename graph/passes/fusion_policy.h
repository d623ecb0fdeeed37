// What the passes that form kernels must know of the device.
#pragma once

#include <cstddef>

#include "graph/ir/size.h"

namespace opbridge {

struct FusionPolicy {
  /// Beyond this many ops a kernel spills registers, and takes long to compile.
  std::size_t most_ops = 96;
  /// A kernel that reduces its whole domain, and then reads it again, has little parallelism.
  double most_serial_elements = 1 << 16;
  /// How many rows share one partial sum of their columns.
  Size (*rows_per_block)(const Size& rows, const Size& row_length) = nullptr;
};

}  // namespace opbridge
