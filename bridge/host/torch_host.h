// PyTorch's allocators, intra-op threads and streams, behind the lower layers' interface.
#pragma once

#include "bridge/visibility.h"
#include "kernels/loader/host.h"

namespace opbridge {

[[nodiscard]] OPBRIDGE_CORE_API const Host& torch_host();

}  // namespace opbridge
