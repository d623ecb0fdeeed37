// The gradients of attention. The weights are computed again, a block at a time.
#pragma once

#include "graph/offload/native/attention.h"

namespace opbridge::cpu {

struct AttentionGradients {
  /// As it was run, with its `output` and `log_sum_exp`, which are only read.
  Attention forward;
  /// Of the output.
  Heads<ConstPointer> given;
  Heads<Pointer> query;
  Heads<Pointer> key;
  Heads<Pointer> value;
};

/// The result does not depend on the number of threads.
void attend_backward(const Machine& machine, const AttentionGradients& problem);

}  // namespace opbridge::cpu
