// Calls a formula so that autograd, forward mode and torch.func all see one op.
#pragma once

#include "bridge/formulas/formula.h"

namespace opbridge {

/// `known` is empty, or has the results' values, with no history. The formula then does not run,
/// and gives only their derivatives.
[[nodiscard]] OPBRIDGE_CORE_API Results apply_formula(const FormulaPointer& formula,
                                                      const Operands& operands,
                                                      at::TensorList known = {});

/// For operands of which some are batched at `level`. The results have the batch axis first.
[[nodiscard]] Results apply_to_batch(const Formula& formula, Operands operands, std::int64_t level,
                                     const c10::SymInt& size, at::TensorList known = {});

/// Takes a gradient or nothing for each result, and gives one for each `wanted` tensor that has
/// any.
[[nodiscard]] Results pull_back(const Formula& formula, Operands operands, const Mask& wanted,
                                at::TensorList grads, at::TensorList known = {});

[[nodiscard]] inline bool has_tangent(const at::Tensor& tensor) {
  return tensor.defined() && tensor._fw_grad(/*level=*/0).defined();
}

/// Gives the results of a call their tangents, if an operand has one.
void push_forward(const Formula& formula, const Operands& operands, at::TensorList results);

}  // namespace opbridge
