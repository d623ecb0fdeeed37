// Computes the gradients of one call through `<op>_backward`, from what its autograd node kept.
#pragma once

#include <c10/util/FunctionRef.h>

#include "bridge/formulas/formula.h"
#include "bridge/ops/missing_gradient.h"
#include "bridge/ops/operator.h"

namespace opbridge {

/// How a call's formula gives the derivatives that `<op>_backward` does not.
struct Fallback {
  Fallback() = default;
  /// Takes out of `operands` the tensors that the backward names, which are kept for it anyway.
  Fallback(const Invocation& call, FormulaPointer function, Operands& operands);

  /// Null if there is none, or none can be needed.
  FormulaPointer formula;
  /// For each edge, its position among the formula's tensors.
  c10::SmallVector<std::size_t, 8> positions;
  /// For each tensor that was taken out, its position there and among the backward's inputs.
  c10::SmallVector<std::pair<std::size_t, std::size_t>, 8> shared;
};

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
  const Fallback& fallback;
  /// The rest of the formula's operands. Asked only when they are needed.
  c10::function_ref<Operands()> other_operands;
};

/// Takes a gradient for each of the forward's outputs, and returns one for each edge.
[[nodiscard]] std::vector<at::Tensor> differentiate(Backward backward,
                                                    const std::vector<at::Tensor>& grads);

}  // namespace opbridge
