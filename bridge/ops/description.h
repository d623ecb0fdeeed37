// What Python needs to know of an op's signature.
#pragma once

#include <nlohmann/json.hpp>

#include "bridge/ops/schema.h"

namespace opbridge {

/// For the scripts of bridge/hooks, about one of the dispatcher's ops.
[[nodiscard]] nlohmann::json describe_for_hooks(const Definition& definition,
                                                const Declaration& declaration);

/// For the caches' digest: which kernels stand behind the op.
[[nodiscard]] nlohmann::json describe_kernels(const Definition& definition);

}  // namespace opbridge
