// The Autograd kernel of every op.
#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/autograd/variable.h>

#include "bridge/ops/backward_node.h"
#include "bridge/ops/missing_gradient.h"
#include "kernels/base/error.h"

namespace opbridge {
namespace {

bool may_have_derivative(const Parameter& tensor) {
  return !tensor.nograd && (!tensor.dtype || is_inexact(*tensor.dtype));
}

bool writes_a_differentiable(const Signature& signature) {
  for (std::size_t index = 0; index < signature.parameters.size(); ++index) {
    if (signature.is_written(index) && may_have_derivative(signature.parameters[index]))
      return true;
  }
  return false;
}

/// Whether the call must be recorded. Throws for what cannot be.
bool needs_history(const Invocation& call) {
  const bool grad_mode = at::GradMode::is_enabled();
  bool needed = false;
  for_each_tensor(call.inputs(), [&](std::size_t index, const at::Tensor& tensor) {
    if (tensor.unsafeGetTensorImpl()->autograd_meta() == nullptr) return;
    const Parameter& parameter = call.signature().parameters[index];
    const bool wants_gradient = grad_mode && tensor.requires_grad();
    if (parameter.mut && wants_gradient) {
      refuse(call.definition.name, ": '", parameter.name, "' requires grad, and is written in ",
             "place. Call the op under torch.no_grad(), or pass a detached tensor.");
    }
    if (!parameter.mut && (parameter.nograd || !writes_a_differentiable(call.signature()))) return;
    if (tensor._fw_grad(/*level=*/0).defined()) {
      refuse(call.definition.name, ": forward-mode differentiation is needed for '", parameter.name,
             "', but signatures declare only backwards. Use reverse mode, such as jacrev.");
    }
    needed |= wants_gradient;
  });
  return needed;
}

void run_below_autograd(const Invocation& call, const c10::OperatorHandle& handle) {
  const at::AutoDispatchBelowAutograd guard;
  handle.redispatchBoxed(call.keys & c10::after_autograd_keyset, &call.stack);
}

/// What the call will write in place comes to depend on the inputs, with no declared derivative.
class WrittenInputs {
 public:
  explicit WrittenInputs(const Invocation& call) : definition_(call.definition) {
    if (!call.signature().has_mut) return;
    for_each_tensor(call.inputs(), [&](std::size_t index, const at::Tensor& tensor) {
      const Parameter& parameter = call.signature().parameters[index];
      if (parameter.nograd) return;
      if (!parameter.mut) {
        sources_.push_back(tensor);
      } else if (is_inexact(tensor)) {
        auto* view = torch::autograd::impl::get_view_autograd_meta(tensor);
        if (view != nullptr && view->has_bw_view()) torch::autograd::handle_view_on_rebase(view);
        written_.emplace_back(&parameter, tensor);
      }
    });
  }

  void attach() const {
    for (const auto& [parameter, tensor] : written_) {
      attach_missing_gradient(
          tensor, sources_,
          concat(definition_.name, ": a derivative through '", parameter->name, "' is needed, but ",
                 "it was written in place. Return it as an output, or mark it nograd."));
    }
  }

 private:
  const Definition& definition_;
  c10::SmallVector<at::Tensor, 8> sources_;
  std::vector<std::pair<const Parameter*, at::Tensor>> written_;
};

void record(const Invocation& call) {
  const auto node = make_node<BackwardNode>(call);
  const WrittenInputs written(call);

  const std::span<const Parameter> outputs = call.outputs();
  const bool hides_some =
      !std::all_of(outputs.begin(), outputs.end(),
                   [&](const Parameter& output) { return call.returns(output); });
  run_below_autograd(call, hides_some ? *call.definition.op->with_saved : call.handle);
  node->attach(std::span(call.stack).last(outputs.size()));
  announce(node);
  written.attach();

  const std::size_t first = call.stack.size() - outputs.size();
  for (std::size_t index = outputs.size(); index-- > 0;) {
    if (call.returns(outputs[index])) continue;
    call.stack.erase(call.stack.begin() + static_cast<std::ptrdiff_t>(first + index));
  }
}

}  // namespace

void run_autograd(const Invocation& call) {
  if (needs_history(call)) {
    record(call);
  } else if (const c10::DispatchKey next =
                 (call.keys & c10::after_autograd_keyset).highestPriorityTypeId();
             next == c10::DispatchKey::CPU || next == c10::DispatchKey::CUDA) {
    run_kernel(call);  // Where a second dispatch would arrive.
  } else {
    run_below_autograd(call, call.handle);
  }
}

}  // namespace opbridge
