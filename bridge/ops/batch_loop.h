// Runs an op once for each item of a vmap, with the effect of one call on them all.
#pragma once

#include "bridge/ops/operator.h"

namespace opbridge {

/// What a tensor that is batched at `level` wraps, with the batch axis first.
[[nodiscard]] at::Tensor batch_first(const at::Tensor& batched, std::int64_t level);

/// Gives the returned outputs, with the batch axis first. There is at least one item, and every
/// `mut` tensor is batched.
[[nodiscard]] torch::jit::Stack run_in_loop(const Invocation& call, std::int64_t level,
                                            std::int64_t count);

}  // namespace opbridge
