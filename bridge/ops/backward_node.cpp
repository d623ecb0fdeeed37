#include "bridge/ops/backward_node.h"

#include <torch/csrc/autograd/variable.h>

#include "bridge/ops/formula_call.h"

namespace opbridge {

using torch::autograd::SavedVariable;
using torch::autograd::variable_list;

BackwardNode::BackwardNode(const Invocation& call, const FormulaPointer& formula)
    : definition_(call.definition), kept_(definition_.wiring.sources.size()) {
  using enum Wiring::Source::Kind;
  const Signature& signature = call.signature();
  next_edges().reserve(signature.input_count);
  for_each_tensor(call.inputs(), [&](std::size_t index, const at::Tensor& tensor) {
    if (signature.parameters[index].nograd) return;
    add_next_edge(torch::autograd::impl::gradient_edge(tensor));
    parameters_.push_back(static_cast<std::uint8_t>(index));
  });
  if (formula && may_need_formula(call)) {
    Operands operands = operands_to_keep(call);
    fallback_ = Fallback(call, formula, operands);
    others_ = SavedCall(formula, operands);
  }
  bool needs_sizes = false;
  for (std::size_t index = 0; index < kept_.size(); ++index) {
    const Wiring::Source& source = definition_.wiring.sources[index];
    needs_sizes |= source.kind == kExtent;
    if (source.kind != kInput) continue;
    const c10::IValue& input = call.inputs()[source.index];
    if (input.isTensor()) {
      kept_[index].tensor = SavedVariable(input.toTensor(), /*is_output=*/false);
      needs_sizes |= signature.broadcast && signature.parameters[source.index].leading;
    } else {
      kept_[index].scalar = input;
    }
  }
  if (!needs_sizes) return;
  const BoundCall<SymbolicSizes> bound(call);
  if (signature.broadcast) leading_.assign(bound->leading().begin(), bound->leading().end());
  for (std::size_t index = 0; index < kept_.size(); ++index) {
    const Wiring::Source& source = definition_.wiring.sources[index];
    if (source.kind == kExtent) kept_[index].scalar = bound->variable(source.index);
  }
}

bool BackwardNode::may_need_formula(const Invocation& call) const {
  const Wiring& wiring = definition_.wiring;
  bool lacks = !definition_.backward->has_formula();
  for (std::size_t edge = 0; edge < num_outputs(); ++edge)
    lacks |= next_edge(edge).is_valid() && !wiring.results[parameters_[edge]];
  for (std::size_t at = call.inputs().size(); at < call.signature().parameters.size(); ++at) {
    const Parameter& output = call.signature().parameters[at];
    lacks |= !output.saved && output.may_have_derivative() && !wiring.takes_gradient_of(at);
  }
  return lacks;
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
    if (!signature.parameters[signature.input_count + index].nograd && is_inexact(*output)) {
      torch::autograd::impl::set_gradient_edge(*output, {self(), number});
    }
  }
  for (std::size_t index = 0; index < kept_.size(); ++index) {
    const Wiring::Source& source = definition_.wiring.sources[index];
    if (source.kind != Wiring::Source::Kind::kOutput) continue;
    if (const at::Tensor* output = tensor_in(outputs[source.index - signature.input_count])) {
      kept_[index].tensor = SavedVariable(*output, /*is_output=*/output->requires_grad());
    }
  }
}

void BackwardNode::release_variables() {
  const std::scoped_lock lock(mutex_);
  for (Kept& kept : kept_) kept.tensor.reset_data();
  others_.release();
}

bool BackwardNode::keeps_tensor(std::size_t index) const {
  using enum Wiring::Source::Kind;
  const Wiring::Source& source = definition_.wiring.sources[index];
  return source.kind == kOutput ||
         (source.kind == kInput && definition_.signature.parameters[source.index].is_tensor());
}

BackwardNode::Targets BackwardNode::targets() const {
  Targets wanted;
  for (std::size_t edge = 0; edge < num_outputs(); ++edge) {
    if (task_should_compute_output(edge)) wanted.push_back({edge, parameters_[edge]});
  }
  return wanted;
}

variable_list BackwardNode::apply(variable_list&& grads) {
  const std::scoped_lock lock(mutex_);
  torch::jit::Stack kept;
  kept.reserve(kept_.size());
  for (std::size_t index = 0; index < kept_.size(); ++index) {
    kept.push_back(keeps_tensor(index) ? kept_[index].tensor.unpack(self()) : kept_[index].scalar);
  }
  return differentiate({definition_, std::move(kept), leading_, num_outputs(), targets(),
                        [&](std::size_t output) { return form_of(*this, output); },
                        [&](std::size_t edge) { return form_of(next_edge(edge)); }, fallback_,
                        [&] { return others_.unpack(); }},
                       grads);
}

}  // namespace opbridge
