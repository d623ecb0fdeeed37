// The native backend's steps for attention.
#pragma once

#include "graph/offload/backend.h"

namespace opbridge {

[[nodiscard]] Pattern attention_pattern();
[[nodiscard]] Pattern attention_backward_pattern();

}  // namespace opbridge
