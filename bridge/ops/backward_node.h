// The autograd node of one call. It keeps what `<op>_backward` names, and calls that op. It keeps
// the other inputs only if the op's formula may have to give a derivative.
#pragma once

#include <torch/csrc/autograd/saved_variable.h>

#include "bridge/formulas/formula_node.h"
#include "bridge/ops/backward.h"

namespace opbridge {

/// It has an edge for each tensor among the op's inputs, and receives a gradient for each output.
class BackwardNode final : public NodeBase<> {
 public:
  /// Before the forward runs. `formula` may be null.
  BackwardNode(const Invocation& call, const FormulaPointer& formula);

  /// After it ran, with all its outputs. Makes the differentiable ones point here.
  void attach(std::span<const c10::IValue> outputs);

  [[nodiscard]] std::string name() const override { return definition_.name + "_backward"; }
  void release_variables() override;

  /// These two serve compiled autograd, and are in compiled_autograd.cpp.
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& args) const override;
  torch::autograd::variable_list apply_with_saved(
      const torch::autograd::variable_list& grads,
      torch::dynamo::autograd::SwapSavedVariables& saved) override;

 private:
  /// One input of the backward. Gradients leave both members empty.
  struct Kept {
    torch::autograd::SavedVariable tensor;
    c10::IValue scalar;
  };
  using Targets = c10::SmallVector<Backward::Target, 8>;

  torch::autograd::variable_list apply(torch::autograd::variable_list&& grads) override;
  [[nodiscard]] bool may_need_formula(const Invocation& call) const;
  [[nodiscard]] bool keeps_tensor(std::size_t index) const;
  [[nodiscard]] Targets targets() const;
  /// The form of each output, and then of each edge.
  [[nodiscard]] std::vector<TensorForm> forms() const;
  /// All that may differ between two runs of one compiled graph, apart from tensors.
  [[nodiscard]] std::vector<c10::SymInt> integers() const;

  const Definition& definition_;
  /// The parameter behind each edge.
  c10::SmallVector<std::uint8_t, 8> parameters_;
  std::vector<Kept> kept_;
  /// What `...` was broadcast to, for an op that broadcasts.
  c10::SmallVector<c10::SymInt, 4> leading_;
  Fallback fallback_;
  SavedCall others_;
};

}  // namespace opbridge
