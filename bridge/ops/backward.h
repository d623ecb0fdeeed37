// Computes the gradients of one call through `<op>_backward`, from what its autograd node kept.
#pragma once

#include <c10/util/FunctionRef.h>

#include "bridge/ops/missing_gradient.h"
#include "bridge/ops/operator.h"

namespace opbridge {

struct Backward {
  /// A gradient that is wanted.
  struct Target {
    std::size_t edge;
    std::size_t parameter;
  };

  const Definition& forward;
  /// A value for each input of the backward, but None for the gradients.
  torch::jit::Stack kept;
  /// What `...` was broadcast to, for an op that broadcasts.
  c10::SymIntArrayRef leading;
  std::size_t edge_count;
  c10::ArrayRef<Target> targets;
  /// Asked only for a gradient that did not arrive, and for one that cannot be computed.
  c10::function_ref<TensorForm(std::size_t)> form_of_output;
  c10::function_ref<TensorForm(std::size_t)> form_of_edge;
};

/// Takes a gradient for each of the forward's outputs, and returns one for each edge.
[[nodiscard]] std::vector<at::Tensor> differentiate(Backward backward,
                                                    const std::vector<at::Tensor>& grads);

}  // namespace opbridge
