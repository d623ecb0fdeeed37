// What the tests see of the compiler.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "bridge/visibility.h"

namespace opbridge {

/// Each overload in the op table, such as `aten::add.Tensor`.
[[nodiscard]] OPBRIDGE_CORE_API std::vector<std::string> table_ops();

/// With no GPU: what list_cuda_steps gives, and what NVRTC makes of a source.
[[nodiscard]] OPBRIDGE_CORE_API std::string list_cuda_kernels(
    const std::string& json, const std::vector<std::vector<std::int64_t>>& extents);
[[nodiscard]] OPBRIDGE_CORE_API std::size_t cuda_image_size(const std::string& source,
                                                            int capability);

}  // namespace opbridge
