// Relay's products of matrices. Each takes its two operands.
#pragma once

#include "graph/tvm/relay/builder.h"

namespace opbridge::relay {

/// data[..., K] * weight[N, K]^T
[[nodiscard]] ValueId dense(Builder& builder);
[[nodiscard]] ValueId batch_matmul(Builder& builder);

}  // namespace opbridge::relay
