// A traced call, as the dispatcher takes it.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <span>
#include <utility>
#include <vector>

#include "graph/ir/call.h"

namespace opbridge {

/// Throws Error if the op is not registered.
[[nodiscard]] c10::OperatorHandle find_op(const std::string& name);

class BoxedCall {
 public:
  /// Throws Error if the op is not registered, or does not take the call's arguments.
  BoxedCall(const Call& call, const Extents& extents);

  /// `operands` has a tensor for each of the node's operands.
  [[nodiscard]] torch::jit::Stack stack_for(std::span<const at::Tensor> operands) const;

  [[nodiscard]] const c10::OperatorHandle& op() const { return op_; }

 private:
  c10::OperatorHandle op_;
  Extents extents_;
  /// The arguments that are the same in every run, and the others with their positions.
  torch::jit::Stack stack_;
  std::vector<std::pair<std::size_t, Attribute>> with_tensors_;
};

}  // namespace opbridge
