// Relay's normalisations, each along any axis. They take all the kernel's inputs.
#pragma once

#include <vector>

#include "graph/tvm/relay/builder.h"

namespace opbridge::relay {

/// As in inference: the normalised data, and then the mean and the variance that it was given.
[[nodiscard]] std::vector<ValueId> batch_norm(Builder& builder);
[[nodiscard]] ValueId instance_norm(Builder& builder);
[[nodiscard]] ValueId layer_norm(Builder& builder);
[[nodiscard]] ValueId softmax(Builder& builder);

}  // namespace opbridge::relay
