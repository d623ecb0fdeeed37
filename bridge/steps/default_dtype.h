// PyTorch's default dtype belongs to the process, and may not be the one that a graph was traced
// with.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace opbridge {

/// Changes the arguments of an ATen call that would consult the default dtype, so that it computes
/// what it would if that were `traced`. `result` is the dtype that tracing gave its first result.
void spell_out_default_dtype(const c10::OperatorHandle& op, torch::jit::Stack& stack,
                             c10::ScalarType traced, c10::ScalarType result);

}  // namespace opbridge
