// The backend that runs composites on opbridge's own float32 kernels, in this folder.
#pragma once

#include "graph/offload/backend.h"

namespace opbridge {

[[nodiscard]] Backend native_backend();

}  // namespace opbridge
