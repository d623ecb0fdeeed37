// PyTorch, as compiled graphs see it.
#pragma once

#include "graph/plan/framework.h"

namespace opbridge {

[[nodiscard]] const Framework& torch_framework();

}  // namespace opbridge
