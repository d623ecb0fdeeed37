#include "bridge/ops/backward.h"

#include <ATen/ops/zeros.h>

#include "kernels/base/error.h"

namespace opbridge {
namespace {

/// Why no input's gradient can be computed from `grads`, or nothing.
std::string obstacle(const Definition& forward, const std::vector<at::Tensor>& grads) {
  const Signature& signature = forward.signature;
  if (forward.backward == nullptr) {
    return concat(forward.name, ": a gradient is needed, but the op has no backward. Declare ",
                  signature.name, "_backward, or detach its inputs.");
  }
  for (std::size_t index = 0; index < grads.size(); ++index) {
    const std::size_t output = signature.input_count + index;
    if (!grads[index].defined() || forward.wiring.takes_gradient_of(output)) continue;
    const std::string& name = signature.parameters[output].name;
    return concat(forward.name, ": a derivative through '", name, "' is needed, but ",
                  signature.name, "_backward does not take grad_", name,
                  ". Add that parameter, or mark the output nograd if it has no derivative.");
  }
  return {};
}

void complete_argument(Backward& backward, std::size_t index,
                       const std::vector<at::Tensor>& grads) {
  using enum Wiring::Source::Kind;
  const Signature& signature = backward.forward.signature;
  const Wiring::Source& source = backward.forward.wiring.sources[index];
  c10::IValue& argument = backward.kept[index];
  if (source.kind == kGradient) {
    const std::size_t output = source.index - signature.input_count;
    if (grads[output].defined()) {
      argument = grads[output];
    } else if (!source.optional) {
      const TensorForm form = backward.form_of_output(output);
      argument = at::zeros_symint(form.shape, form.options);
    }
    return;
  }
  const at::Tensor* tensor = tensor_in(argument);
  if (tensor == nullptr) {
    if (argument.isTensor()) argument = {};
  } else if (source.kind == kInput && signature.broadcast &&
             signature.parameters[source.index].leading) {
    c10::SymDimVector shape(backward.leading.begin(), backward.leading.end());
    const c10::SymIntArrayRef sizes = tensor->sym_sizes();
    shape.append(sizes.end() - signature.parameters[source.index].extents.size(), sizes.end());
    argument = tensor->expand_symint(shape);
  }
}

std::string explain_no_result(const Definition& forward, const Parameter& input) {
  const std::string start =
      concat(forward.name, ": the gradient of '", input.name, "' is needed, but ");
  if (input.list) return start + "lists have none. Detach its tensors, or mark it nograd.";
  return concat(start, forward.signature.name, "_backward does not return grad_", input.name,
                ". Add that output, or detach the input.");
}

}  // namespace

// The engine sums the gradient of an input that was broadcast back down to its shape.
std::vector<at::Tensor> differentiate(Backward backward, const std::vector<at::Tensor>& grads) {
  const Definition& forward = backward.forward;
  std::vector<at::Tensor> results(backward.edge_count);
  const auto arrived = std::ranges::find_if(grads, &at::Tensor::defined);
  if (arrived == grads.end()) return results;
  if (forward.op->definition.load() != &forward) {
    refuse(forward.name, ": its module was reloaded after this forward ran, so the backward ",
           "no longer matches. Run the forward again.");
  }

  const std::string why_not = obstacle(forward, grads);
  if (why_not.empty()) {
    for (std::size_t index = 0; index < backward.kept.size(); ++index)
      complete_argument(backward, index, grads);
    // The backward runs in the dtypes that the forward had, wherever it is called from.
    const c10::impl::ExcludeDispatchKeyGuard guard(c10::autocast_dispatch_keyset);
    forward.backward->handle->callBoxed(backward.kept);
  }
  for (const auto [edge, parameter] : backward.targets) {
    const auto result = why_not.empty() ? forward.wiring.results[parameter] : std::nullopt;
    if (result) {
      if (const at::Tensor* gradient = tensor_in(backward.kept[*result])) results[edge] = *gradient;
      continue;
    }
    results[edge] = missing_gradient(
        *arrived, backward.form_of_edge(edge),
        why_not.empty() ? explain_no_result(forward, forward.signature.parameters[parameter])
                        : why_not);
  }
  return results;
}

}  // namespace opbridge
