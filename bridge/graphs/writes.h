// The checks that a run needs before it changes its arguments.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <functional>
#include <span>
#include <string>

#include "bridge/visibility.h"

namespace opbridge {

/// Throws c10::ValueError if a tensor at one of the positions `written` may share memory with
/// itself or with another. Views of one buffer pass if they have no element in common. Tensors that
/// have no memory are skipped.
OPBRIDGE_CORE_API void refuse_shared_memory(const std::string& graph,
                                            std::span<const at::Tensor* const> tensors,
                                            std::span<const std::size_t> written,
                                            const std::function<std::string(std::size_t)>& name_of);

}  // namespace opbridge
