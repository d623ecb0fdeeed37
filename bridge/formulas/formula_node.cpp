#include "bridge/formulas/formula_node.h"

#include <torch/csrc/autograd/variable.h>

#include "bridge/formulas/apply.h"

namespace opbridge {

using torch::autograd::variable_list;

SavedCall::SavedCall(FormulaPointer function, const Operands& operands)
    : formula(std::move(function)), scalars(operands.scalars) {
  tensors.reserve(operands.tensors.size());
  for (const at::Tensor& tensor : operands.tensors)
    tensors.emplace_back(tensor, /*is_output=*/false);
}

Operands SavedCall::unpack() const {
  Operands operands{{}, scalars};
  for (const torch::autograd::SavedVariable& tensor : tensors)
    operands.tensors.push_back(tensor.unpack());
  return operands;
}

FormulaNode::FormulaNode(const FormulaPointer& formula, const Operands& operands)
    : saved_(formula, operands) {
  for (const at::Tensor& tensor : operands.tensors) {
    add_next_edge(tensor.defined() ? torch::autograd::impl::gradient_edge(tensor)
                                   : torch::autograd::Edge());
  }
}

void FormulaNode::release_variables() {
  const std::scoped_lock lock(mutex_);
  saved_.release();
}

Mask FormulaNode::wanted() const {
  Mask mask;
  for (std::size_t edge = 0; edge < num_outputs(); ++edge)
    mask.push_back(task_should_compute_output(edge));
  return mask;
}

variable_list FormulaNode::apply(variable_list&& grads) {
  std::unique_lock lock(mutex_);
  Operands operands = saved_.unpack();
  lock.unlock();
  return gradients_of(*saved_.formula, std::move(operands), wanted(), grads);
}

variable_list gradients_of(const Formula& formula, Operands operands, const Mask& wanted,
                           at::TensorList grads) {
  if (std::ranges::none_of(grads, &at::Tensor::defined) || std::ranges::count(wanted, true) == 0)
    return variable_list(wanted.size());
  Results results = pull_back(formula, std::move(operands), wanted, grads);
  return {std::make_move_iterator(results.begin()), std::make_move_iterator(results.end())};
}

void record_formula(const FormulaPointer& formula, const Operands& operands,
                    at::TensorList results) {
  const auto is_tracked = [](const at::Tensor& x) { return x.defined() && x.requires_grad(); };
  if (!at::GradMode::is_enabled() || std::ranges::none_of(operands.tensors, is_tracked)) return;
  const auto node = make_node<FormulaNode>(formula, operands);
  for (const at::Tensor& result : results) {
    if (result.defined() && (result.is_floating_point() || result.is_complex())) {
      torch::autograd::impl::set_gradient_edge(result, {node, node->add_input_metadata(result)});
    } else {
      node->add_input_metadata(FormulaNode::undefined_input());
    }
  }
  announce(node);
}

}  // namespace opbridge
