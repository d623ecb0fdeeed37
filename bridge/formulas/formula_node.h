// The autograd node of a call whose derivatives all come from a formula.
#pragma once

#include <torch/csrc/autograd/saved_variable.h>

#include "bridge/formulas/formula.h"
#include "bridge/ops/node.h"

namespace opbridge {

/// A formula's operands. Its backward computes the forward again from them, and keeps nothing else.
struct SavedCall {
  SavedCall() = default;
  SavedCall(FormulaPointer function, const Operands& operands);

  [[nodiscard]] Operands unpack() const;
  void release() {
    for (torch::autograd::SavedVariable& tensor : tensors) tensor.reset_data();
  }

  FormulaPointer formula;
  std::vector<torch::autograd::SavedVariable> tensors;
  decltype(Operands::scalars) scalars;
};

/// It has an edge for each of the formula's tensors, and receives a gradient for each result.
class FormulaNode final : public NodeBase<> {
 public:
  FormulaNode(const FormulaPointer& formula, const Operands& operands);

  [[nodiscard]] std::string name() const override { return "opbridge::FormulaBackward"; }
  void release_variables() override;

  /// These two serve compiled autograd, and are in ops/compiled_autograd.cpp.
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& args) const override;
  torch::autograd::variable_list apply_with_saved(
      const torch::autograd::variable_list& grads,
      torch::dynamo::autograd::SwapSavedVariables& saved) override;

 private:
  torch::autograd::variable_list apply(torch::autograd::variable_list&& grads) override;
  [[nodiscard]] Mask wanted() const;

  SavedCall saved_;
};

/// As pull_back, in the engine's types.
[[nodiscard]] torch::autograd::variable_list gradients_of(const Formula& formula, Operands operands,
                                                          const Mask& wanted, at::TensorList grads);

/// Makes the floating results point to a new node, if an operand requires grad. A result that is
/// passed as undefined stays without history.
void record_formula(const FormulaPointer& formula, const Operands& operands,
                    at::TensorList results);

}  // namespace opbridge
