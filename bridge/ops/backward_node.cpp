#include "bridge/ops/backward_node.h"

#include <torch/csrc/autograd/variable.h>

#include "bridge/ops/bound_call.h"
#include "bridge/ops/missing_gradient.h"

namespace opbridge {

using torch::autograd::SavedVariable;
using torch::autograd::variable_list;

BackwardNode::BackwardNode(const Invocation& call, torch::autograd::edge_list edges)
    : NodeBase(std::move(edges)),
      definition_(call.definition),
      kept_(definition_.wiring.sources.size()) {
  bool keeps_rows = false;
  for (std::size_t index = 0; index < kept_.size(); ++index) {
    const std::size_t source = definition_.wiring.sources[index].parameter;
    if (call.signature().is_output(source)) continue;
    const c10::IValue& input = call.inputs()[source];
    if (input.isTensor()) {
      kept_[index].tensor = SavedVariable(input.toTensor(), /*is_output=*/false);
      keeps_rows |= call.signature().parameters[source].leading;
    } else {
      kept_[index].scalar = input;
    }
  }
  if (keeps_rows && call.signature().broadcast) {
    const BoundCall<SymbolicSizes> bound(call);
    leading_.assign(bound->leading().begin(), bound->leading().end());
  }
}

void BackwardNode::attach(std::span<const c10::IValue> outputs) {
  const Signature& signature = definition_.signature;
  for (std::size_t index = 0; index < outputs.size(); ++index) {
    const at::Tensor* output = tensor_in(outputs[index]);
    if (output == nullptr) {
      add_input_metadata(undefined_input());
      continue;
    }
    const std::uint32_t number = add_input_metadata(*output);
    if (!signature.parameters[signature.input_count + index].nograd &&
        (output->is_floating_point() || output->is_complex())) {
      torch::autograd::impl::set_gradient_edge(*output, {self(), number});
    }
  }
  for (std::size_t index = 0; index < kept_.size(); ++index) {
    const Wiring::Source& source = definition_.wiring.sources[index];
    if (source.gradient || !signature.is_output(source.parameter)) continue;
    if (const at::Tensor* output = tensor_in(outputs[source.parameter - signature.input_count])) {
      kept_[index].tensor = SavedVariable(*output, /*is_output=*/output->requires_grad());
    }
  }
}

void BackwardNode::release_variables() {
  const std::scoped_lock lock(mutex_);
  for (Kept& kept : kept_) kept.tensor.reset_data();
}

/// Why no input's gradient can be computed from `grads`, or nothing.
std::string BackwardNode::obstacle(const variable_list& grads) const {
  const Signature& signature = definition_.signature;
  if (definition_.backward == nullptr) {
    return concat(definition_.name, ": a gradient is needed, but the op has no backward. Declare ",
                  signature.name, "_backward, or detach its inputs.");
  }
  for (std::size_t index = 0; index < grads.size(); ++index) {
    const std::size_t output = signature.input_count + index;
    if (!grads[index].defined() || definition_.wiring.takes_gradient_of(output)) continue;
    const std::string& name = signature.parameters[output].name;
    return concat(definition_.name, ": a derivative through '", name, "' is needed, but ",
                  signature.name, "_backward does not take grad_", name,
                  ". Add that parameter, or mark the output nograd if it has no derivative.");
  }
  return {};
}

c10::IValue BackwardNode::argument(std::size_t index, const variable_list& grads) {
  const Signature& signature = definition_.signature;
  const Wiring::Source& source = definition_.wiring.sources[index];
  const Parameter& origin = signature.parameters[source.parameter];
  if (!origin.is_tensor()) return kept_[index].scalar;
  if (source.gradient) {
    const std::size_t output = source.parameter - signature.input_count;
    if (grads[output].defined()) return grads[output];
    return source.optional ? c10::IValue() : input_metadata(output).zeros_like();
  }
  at::Tensor tensor = kept_[index].tensor.unpack(self());
  if (!tensor.defined()) return {};
  if (!signature.broadcast || !origin.leading || signature.is_output(source.parameter))
    return tensor;
  auto shape = leading_;
  shape.append(tensor.sym_sizes().end() - origin.extents.size(), tensor.sym_sizes().end());
  return tensor.expand_symint(shape);
}

// The engine sums the gradient of an input that was broadcast back down to its shape.
variable_list BackwardNode::apply(variable_list&& grads) {
  const std::scoped_lock lock(mutex_);
  variable_list results(num_outputs());
  const auto arrived = std::find_if(grads.begin(), grads.end(), std::mem_fn(&at::Tensor::defined));
  if (arrived == grads.end()) return results;
  if (definition_.op->definition.load() != &definition_) {
    refuse(definition_.name, ": its module was reloaded after this forward ran, so the backward ",
           "no longer matches. Run the forward again.");
  }

  const std::string why_not = obstacle(grads);
  torch::jit::Stack stack;
  if (why_not.empty()) {
    stack.reserve(kept_.size());
    for (std::size_t index = 0; index < kept_.size(); ++index)
      stack.push_back(argument(index, grads));
    // The backward runs in the dtypes that the forward had, wherever it is called from.
    const c10::impl::ExcludeDispatchKeyGuard guard(c10::autocast_dispatch_keyset);
    definition_.backward->handle->callBoxed(stack);
  }
  for (std::size_t index = 0; index < results.size(); ++index) {
    if (!task_should_compute_output(index)) continue;
    const auto result = why_not.empty() ? definition_.wiring.results[index] : std::nullopt;
    if (result) {
      results[index] = stack[*result].toTensor();
      continue;
    }
    const std::string& name = definition_.signature.parameters[index].name;
    results[index] = missing_gradient(
        *arrived, next_edge(index),
        why_not.empty() ? concat(definition_.name, ": the gradient of '", name, "' is needed, but ",
                                 definition_.signature.name, "_backward does not return grad_",
                                 name, ". Add that output, or detach the input.")
                        : why_not);
  }
  return results;
}

}  // namespace opbridge
