#include "bridge/ops/missing_gradient.h"

#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/variable.h>
#include <torch/library.h>

#include "bridge/ops/node.h"
#include "kernels/base/error.h"

namespace opbridge {
namespace {

using torch::autograd::variable_list;

class MissingNode final : public NodeBase<> {
 public:
  MissingNode(torch::autograd::edge_list edges, std::string message)
      : NodeBase(std::move(edges)), message_(std::move(message)) {}

  [[nodiscard]] std::string name() const override { return "opbridge::MissingBackward"; }

  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& /*args*/) const override {
    refuse(message_);
  }

 private:
  variable_list apply(variable_list&& grads) override {
    variable_list results(num_outputs());
    for (std::size_t index = 0; index < results.size(); ++index) {
      if (!grads[0].defined() || !task_should_compute_output(index)) continue;
      results[index] = missing_gradient(grads[0], form_of(next_edge(index)), message_);
    }
    return results;
  }

  std::string message_;
};

void raise(const c10::OperatorHandle& /*op*/, torch::jit::Stack* stack) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, stack->back().toStringRef());
}

void trace(const c10::OperatorHandle& /*op*/, torch::jit::Stack* stack) {
  const auto arguments = torch::jit::last(*stack, 4);
  at::Tensor result =
      at::detail::empty_symint_meta(arguments[1].toSymIntVector(), arguments[2].toScalarType(),
                                    std::nullopt, c10::kMeta, std::nullopt, std::nullopt);
  torch::jit::drop(*stack, 4);
  stack->emplace_back(std::move(result));
}

/// Without history, a derivative of the missing gradient would pass for zero.
void differentiate_again(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                         torch::jit::Stack* stack) {
  const at::Tensor grad = torch::jit::peek(*stack, 0, 4).toTensor();
  const std::string message = stack->back().toStringRef();
  {
    const at::AutoDispatchBelowAutograd guard;
    op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
  }
  if (at::GradMode::is_enabled() && grad.requires_grad())
    attach_missing_gradient(stack->back().toTensor(), grad, message);
}

TORCH_LIBRARY_FRAGMENT(opbridge, library) {
  using Function = torch::CppFunction;
  library.def("_missing_gradient(Tensor grad, SymInt[] size, ScalarType dtype, str why) -> Tensor",
              {at::Tag::pt2_compliant_tag});
  library.impl("_missing_gradient", c10::DispatchKey::CompositeExplicitAutograd,
               Function::makeFromBoxedFunction<raise>());
  library.impl("_missing_gradient", c10::kMeta, Function::makeFromBoxedFunction<trace>());
  library.impl("_missing_gradient", c10::DispatchKey::Autograd,
               Function::makeFromBoxedFunction<differentiate_again>());
}

}  // namespace

TensorForm form_of(const torch::autograd::Node& node, std::size_t input) {
  const torch::autograd::InputMetadata& metadata = node.input_metadata(input);
  if (metadata.was_default_constructed()) return {};
  const c10::SymIntArrayRef shape = metadata.shape_as_dim_vector();
  return {{shape.begin(), shape.end()}, metadata.options()};
}

TensorForm form_of(const torch::autograd::Edge& edge) {
  return form_of(*edge.function, edge.input_nr);
}

at::Tensor missing_gradient(const at::Tensor& grad, const TensorForm& form,
                            const std::string& message) {
  static const c10::OperatorHandle op =
      c10::Dispatcher::singleton().findSchemaOrThrow("opbridge::_missing_gradient", "");
  torch::jit::Stack stack{grad, c10::SymIntArrayRef(form.shape),
                          form.options.dtype().toScalarType(), message};
  op.callBoxed(stack);
  return stack.back().toTensor();
}

void attach_missing_gradient(const at::Tensor& result, at::TensorList inputs,
                             const std::string& message) {
  // The node of a view that was written must have the view's old value as its first edge.
  torch::autograd::edge_list edges(1);
  for (const at::Tensor& input : inputs) {
    edges.push_back(torch::autograd::impl::gradient_edge(input));
  }
  const auto node = make_node<MissingNode>(std::move(edges), message);
  torch::autograd::impl::rebase_history(result, {node, node->add_input_metadata(result)});
  announce(node);
}

}  // namespace opbridge
