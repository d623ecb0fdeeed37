// The autograd node of one call. It keeps only what `<op>_backward` names, and calls that op.
#pragma once

#include <torch/csrc/autograd/saved_variable.h>

#include "bridge/ops/node.h"
#include "bridge/ops/operator.h"

namespace opbridge {

/// It has an edge for each input of the op and receives a gradient for each output, by position.
class BackwardNode final : public NodeBase<> {
 public:
  /// Before the forward runs.
  BackwardNode(const Invocation& call, torch::autograd::edge_list edges);

  /// After it ran, with all its outputs. Makes the differentiable ones point here.
  void attach(std::span<const c10::IValue> outputs);

  [[nodiscard]] std::string name() const override { return definition_.name + "_backward"; }
  void release_variables() override;

 private:
  /// One input of the backward. Gradients leave both members empty.
  struct Kept {
    torch::autograd::SavedVariable tensor;
    c10::IValue scalar;
  };

  torch::autograd::variable_list apply(torch::autograd::variable_list&& grads) override;
  [[nodiscard]] std::string obstacle(const torch::autograd::variable_list& grads) const;
  [[nodiscard]] c10::IValue argument(std::size_t index,
                                     const torch::autograd::variable_list& grads);

  const Definition& definition_;
  std::vector<Kept> kept_;
  /// What `...` was broadcast to, for an op that broadcasts.
  c10::SmallVector<c10::SymInt, 4> leading_;
};

}  // namespace opbridge
