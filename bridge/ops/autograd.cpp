// The Autograd kernel of every op.
#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/autograd/variable.h>

#include "bridge/formulas/apply.h"
#include "bridge/ops/backward_node.h"
#include "bridge/ops/formula_call.h"
#include "bridge/ops/missing_gradient.h"
#include "kernels/base/error.h"

namespace opbridge {
namespace {

bool writes_a_differentiable(const Signature& signature) {
  for (std::size_t index = 0; index < signature.parameters.size(); ++index) {
    if (signature.is_written(index) && signature.parameters[index].may_have_derivative())
      return true;
  }
  return false;
}

struct Needs {
  bool history = false;
  bool tangents = false;
};

void check_forward_mode(const Invocation& call, const Parameter& parameter) {
  const auto fail = [&](const char* reason) {
    refuse(call.definition.name, ": forward-mode differentiation is needed for '", parameter.name,
           "', but ", reason);
  };
  if (!call.definition.op->has_formula())
    fail(
        "signatures declare only backwards. Use reverse mode, such as jacrev, or give the op a "
        "formula.");
  for (const Parameter& other : call.signature().parameters) {
    if (other.mut && other.may_have_derivative())
      fail("the op writes in place. Return that tensor as an output, or mark it nograd.");
  }
}

/// Throws for what cannot be differentiated.
Needs needs_of(const Invocation& call) {
  const bool grad_mode = at::GradMode::is_enabled();
  Needs needs;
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
      check_forward_mode(call, parameter);
      needs.tangents |= !parameter.nograd;
    }
    needs.history |= wants_gradient;
  });
  return needs;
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

/// The results on the stack that may have derivatives, by the outputs that a formula gives.
Results differentiable_results(const Invocation& call) {
  const torch::jit::Stack& stack = call.stack;
  auto value = stack.end() - std::ssize(call.handle.schema().returns());
  Results results;
  for (const Parameter& output : call.outputs()) {
    const at::Tensor* tensor = call.returns(output) ? tensor_in(*value++) : nullptr;
    if (!output.saved)
      results.push_back(tensor == nullptr || output.nograd ? at::Tensor() : *tensor);
  }
  return results;
}

/// A formula that stands in for the kernel gives no `saved` outputs for a backward to read.
bool can_use_declared_backward(const Invocation& call) {
  return call.definition.backward != nullptr &&
         (!call.definition.op->with_saved || server_of(call) != Server::kFormula);
}

void run_untracked(const Invocation& call) {
  const c10::DispatchKey next = (call.keys & c10::after_autograd_keyset).highestPriorityTypeId();
  if (next == c10::DispatchKey::CPU || next == c10::DispatchKey::CUDA) {
    run_kernel(call);  // Where a second dispatch would arrive.
  } else {
    run_below_autograd(call, call.handle);
  }
}

void run_with_formula(const Invocation& call, Needs needs) {
  const FormulaPointer formula = call.definition.op->formula();
  const bool is_declared = needs.history && can_use_declared_backward(call);
  const Operands operands = is_declared && !needs.tangents ? Operands() : operands_to_keep(call);
  if (is_declared) {
    record_declared(call, formula);
  } else if (needs.history) {
    const WrittenInputs written(call);
    run_untracked(call);
    record_formula(formula, operands, differentiable_results(call));
    written.attach();
  } else {
    run_untracked(call);
  }
  if (needs.tangents) push_forward(*formula, operands, differentiable_results(call));
}

}  // namespace

void record_declared(const Invocation& call, const FormulaPointer& formula) {
  const auto node = make_node<BackwardNode>(call, formula);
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

void run_autograd(const Invocation& call) {
  const Needs needs = needs_of(call);
  if (!needs.history && !needs.tangents) {
    run_untracked(call);
  } else if (call.definition.op->has_formula()) {
    run_with_formula(call, needs);
  } else {
    record_declared(call, nullptr);
  }
}

}  // namespace opbridge
