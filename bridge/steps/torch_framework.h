// PyTorch, as compiled graphs see it.
#pragma once

#include "graph/runtime/framework.h"

namespace opbridge {

[[nodiscard]] const Framework& torch_framework();

}  // namespace opbridge
