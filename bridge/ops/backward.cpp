#include "bridge/ops/backward.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/zeros.h>

#include "bridge/formulas/apply.h"
#include "bridge/ops/storage.h"
#include "kernels/base/error.h"

namespace opbridge {
namespace {

/// Why no input's gradient can be computed from `grads`, or nothing.
std::string obstacle(const Definition& forward, const std::vector<at::Tensor>& grads) {
  const Signature& signature = forward.signature;
  if (forward.backward == nullptr) {
    return concat(forward.name, ": a gradient is needed, but the op has no backward. Declare ",
                  signature.name, "_backward, give it a formula, or detach its inputs.");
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
    argument = broadcast_to(backward.leading, signature.parameters[source.index], *tensor);
  }
}

std::string explain_no_result(const Definition& forward, const Parameter& input) {
  const std::string start =
      concat(forward.name, ": the gradient of '", input.name, "' is needed, but ");
  if (input.list) return start + "lists have none. Detach its tensors, or mark it nograd.";
  return concat(start, forward.signature.name, "_backward does not return grad_", input.name,
                ". Add that output, or detach the input.");
}

class Differentiation {
 public:
  Differentiation(Backward backward, const std::vector<at::Tensor>& grads)
      : backward_(std::move(backward)),
        forward_(backward_.forward),
        fallback_(backward_.fallback),
        grads_(grads),
        why_not_(obstacle(forward_, grads)),
        results_(backward_.edge_count) {
    for (const auto& [position, index] : fallback_.shared) shared_.push_back(backward_.kept[index]);
  }

  std::vector<at::Tensor> run(const at::Tensor& arrived) && {
    // The backward runs in the dtypes that the forward had, wherever it is called from.
    const c10::impl::ExcludeDispatchKeyGuard guard(c10::autocast_dispatch_keyset);
    const bool has_run = why_not_.empty() && run_declared();
    Targets lacking;
    for (const Backward::Target target : backward_.targets) {
      if (!has_run || !forward_.wiring.results[target.parameter]) lacking.push_back(target);
    }
    if (!lacking.empty() && can_fall_back()) {
      take_from_formula(lacking, false);
    } else {
      for (const auto [edge, parameter] : lacking) {
        results_[edge] = missing_gradient(
            arrived, backward_.form_of_edge(edge),
            why_not_.empty() ? explain_no_result(forward_, forward_.signature.parameters[parameter])
                             : why_not_);
      }
    }
    return std::move(results_);
  }

 private:
  using Targets = c10::SmallVector<Backward::Target, 8>;

  /// A formula knows nothing of `saved` outputs.
  [[nodiscard]] bool can_fall_back() const {
    for (std::size_t at = 0; at < grads_.size(); ++at) {
      if (output(at).saved && grads_[at].defined()) return false;
    }
    return fallback_.formula != nullptr;
  }

  [[nodiscard]] const Parameter& output(std::size_t at) const {
    return forward_.signature.parameters[forward_.signature.input_count + at];
  }

  /// False if the backward has no kernel for these arguments, and the formula can stand in.
  bool run_declared() {
    torch::jit::Stack& stack = backward_.kept;
    for (std::size_t index = 0; index < stack.size(); ++index)
      complete_argument(backward_, index, grads_);
    const Operator& op = *forward_.backward;
    const bool leans_on_formula = can_fall_back() && !op.has_formula();
    if (leans_on_formula &&
        server_of({*op.definition, *op.handle, {}, stack, false}) == Server::kFormula)
      return false;
    // The declared backward gives the values, and the formula gives their own derivatives.
    const bool is_grafted = leans_on_formula && (at::GradMode::is_enabled() || has_tangents());
    for (std::size_t index = 0; is_grafted && index < stack.size(); ++index)
      stack[index] = map_tensors(stack[index], [](const at::Tensor& x) { return x.detach(); });
    op.handle->callBoxed(stack);
    Targets given;
    for (const Backward::Target target : backward_.targets) {
      const std::optional<std::size_t> result = forward_.wiring.results[target.parameter];
      if (!result || tensor_in(stack[*result]) == nullptr) continue;
      results_[target.edge] = stack[*result].toTensor();
      given.push_back(target);
    }
    if (is_grafted && !given.empty()) take_from_formula(given, true);
    return true;
  }

  [[nodiscard]] bool has_tangents() const {
    bool found = false;
    for_each_tensor(backward_.kept, [&](std::size_t /*index*/, const at::Tensor& tensor) {
      for (const at::Tensor* at = &tensor; at != nullptr; at = wrapped_by(*at))
        found |= has_tangent(*at);
    });
    return found;
  }

  /// A checkpoint lets each tensor be unpacked only once.
  const Operands& operands() {
    if (operands_) return *operands_;
    operands_ = backward_.other_operands();
    for (std::size_t at = 0; at < shared_.size(); ++at) {
      if (const at::Tensor* tensor = tensor_in(shared_[at]))
        operands_->tensors[fallback_.shared[at].first] = *tensor;
    }
    return *operands_;
  }

  void take_from_formula(const Targets& targets, bool keeps_values) {
    const auto& tensors = operands().tensors;
    Mask wanted(tensors.size(), false);
    Results known(keeps_values ? tensors.size() : 0);
    for (const Backward::Target target : targets) {
      const std::size_t at = fallback_.positions[target.edge];
      wanted[at] = true;
      if (keeps_values)
        known[at] = at::sum_to(results_[target.edge], tensors[at].sym_sizes())
                        .to(tensors[at].scalar_type());
    }
    Results seeds;
    for (std::size_t at = 0; at < grads_.size(); ++at) {
      if (!output(at).saved) seeds.push_back(grads_[at]);
    }
    const Results found = pull_back(*fallback_.formula, operands(), wanted, seeds, known);
    for (const Backward::Target target : targets)
      results_[target.edge] = found[fallback_.positions[target.edge]];
  }

  Backward backward_;
  const Definition& forward_;
  const Fallback& fallback_;
  const std::vector<at::Tensor>& grads_;
  std::string why_not_;
  std::vector<at::Tensor> results_;
  c10::SmallVector<c10::IValue, 8> shared_;
  std::optional<Operands> operands_;
};

}  // namespace

Fallback::Fallback(const Invocation& call, FormulaPointer function, Operands& operands)
    : formula(std::move(function)) {
  const std::vector<Wiring::Source>& sources = call.definition.wiring.sources;
  std::size_t position = 0;
  for (std::size_t index = 0; index < call.inputs().size(); ++index) {
    const Parameter& parameter = call.signature().parameters[index];
    if (!parameter.is_tensor()) continue;
    const auto source = std::ranges::find_if(sources, [&](const Wiring::Source& each) {
      return each.kind == Wiring::Source::Kind::kInput && each.index == index;
    });
    if (source != sources.end()) {
      shared.emplace_back(position, source - sources.begin());
      operands.tensors[position].reset();
    }
    for (const c10::IValue& item : items_of(call.inputs()[index])) {
      if (tensor_in(item) != nullptr && !parameter.nograd) positions.push_back(position);
      ++position;
    }
  }
}

// The engine sums the gradient of an input that was broadcast back down to its shape.
std::vector<at::Tensor> differentiate(Backward backward, const std::vector<at::Tensor>& grads) {
  const Definition& forward = backward.forward;
  const auto arrived = std::ranges::find_if(grads, &at::Tensor::defined);
  if (arrived == grads.end()) return std::vector<at::Tensor>(backward.edge_count);
  if (forward.op->definition.load() != &forward) {
    refuse(forward.name, ": its module was reloaded after this forward ran, so the backward ",
           "no longer matches. Run the forward again.");
  }
  return Differentiation(std::move(backward), grads).run(*arrived);
}

}  // namespace opbridge
