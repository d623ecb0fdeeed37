// Relay's poolings. Each takes its one input, and returns its result in the same layout.
#pragma once

#include "graph/tvm/relay/builder.h"

namespace opbridge::relay {

/// Over two or three axes.
[[nodiscard]] ValueId max_pool(Builder& builder, std::size_t axes);
[[nodiscard]] ValueId average_pool(Builder& builder, std::size_t axes);

/// `reduction` is ATen's `amax` or `mean.dim`.
[[nodiscard]] ValueId global_pool(Builder& builder, const std::string& reduction);

}  // namespace opbridge::relay
