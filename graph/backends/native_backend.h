// The backend that runs composites on opbridge's own float32 kernels, in graph/cpu.
#pragma once

#include "graph/backends/backend.h"

namespace opbridge {

[[nodiscard]] Backend native_backend();

}  // namespace opbridge
