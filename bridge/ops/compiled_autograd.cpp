// The nodes of ops and formulas under compiled autograd, which first keys its cache by a node's
// state and then records the node as a function of tensors and integers. All other state is a
// constant in both.
#include <torch/csrc/dynamo/compiled_autograd.h>

#include "bridge/ops/backward_node.h"

namespace opbridge {

using torch::autograd::variable_list;

namespace {

bool is_integer(const c10::IValue& value) { return value.isInt() || value.isSymInt(); }

namespace dynamo = torch::dynamo::autograd;

void collect(dynamo::CompiledNodeArgs& args, const SavedCall& call) {
  args.collect(std::uint64_t{reinterpret_cast<std::uintptr_t>(call.formula.get())});
  for (const auto& tensor : call.tensors) args.collect(tensor, /*is_output=*/false);
  for (const c10::IValue& scalar : call.scalars) args.collect(c10::str(scalar));
}

void add_tensors(dynamo::SwapSavedVariables& saved, SavedCall& call, torch::jit::Stack& arguments) {
  for (auto& tensor : call.tensors) {
    saved.before(tensor);
    arguments.emplace_back(tensor.unpack());
    saved.after(tensor);
  }
}

Operands operands_from(std::span<const c10::IValue> tensors,
                       const decltype(Operands::scalars)& scalars) {
  Operands operands{{}, scalars};
  for (const c10::IValue& value : tensors)
    operands.tensors.push_back(value.isTensor() ? value.toTensor() : at::Tensor());
  return operands;
}

/// `arguments` are `tensor_count` tensors, and then integers.
variable_list record_call(const torch::autograd::Node& node, dynamo::SwapSavedVariables& saved,
                          torch::autograd::functional_apply_t function, const variable_list& grads,
                          const torch::jit::Stack& arguments, std::size_t tensor_count) {
  std::vector<c10::TypePtr> types(tensor_count, c10::TensorType::get());
  types.resize(arguments.size(), c10::SymIntType::get());
  const auto& compiler = dynamo::getPyCompilerInterface();
  const std::string bound =
      compiler->bind_function(saved.get_py_compiler(), "opbridge_backward", std::move(function),
                              types, /*is_custom_function=*/true, /*is_traceable=*/true);
  using Metadata = std::vector<std::optional<torch::autograd::InputMetadata>>;
  return compiler->call_function(
      saved.get_py_compiler(), "apply_functional", bound, grads, arguments,
      dynamo::IValuePacker<Metadata>::pack(dynamo::get_input_metadata(node.next_edges())));
}

/// The function that is recorded. It holds no tensor, and only the ranks of its sizes count.
struct RecordedBackward {
  const Definition* definition;
  torch::jit::Stack kept;
  std::vector<std::size_t> tensor_places;
  c10::SymDimVector leading;
  std::size_t edge_count;
  std::vector<Backward::Target> targets;
  std::vector<TensorForm> forms;
  Fallback fallback;
  std::size_t other_count;
  decltype(Operands::scalars) scalars;

  /// `arguments` are the formula's tensors, the backward's, and then what BackwardNode::integers
  /// gives.
  variable_list operator()(const variable_list& grads, const torch::jit::Stack& arguments) const {
    RecordedBackward run = *this;
    auto next = arguments.begin() + static_cast<std::ptrdiff_t>(other_count);
    for (const std::size_t place : tensor_places) run.kept[place] = *next++;
    for (c10::IValue& value : run.kept) {
      if (is_integer(value)) value = *next++;
    }
    for (c10::SymInt& size : run.leading) size = next++->toSymInt();
    for (TensorForm& form : run.forms) {
      for (c10::SymInt& size : form.shape) size = next++->toSymInt();
    }
    return differentiate(
        {*definition, std::move(run.kept), run.leading, edge_count, targets,
         [&](std::size_t output) { return run.forms[output]; },
         [&](std::size_t edge) { return run.forms[grads.size() + edge]; }, fallback,
         [&] { return operands_from({arguments.data(), other_count}, scalars); }},
        grads);
  }
};

}  // namespace

std::vector<TensorForm> BackwardNode::forms() const {
  std::vector<TensorForm> all;
  for (std::size_t output = 0; output < num_inputs(); ++output)
    all.push_back(form_of(*this, output));
  for (const torch::autograd::Edge& edge : next_edges()) {
    all.push_back(edge.is_valid() ? form_of(edge) : TensorForm());
  }
  return all;
}

std::vector<c10::SymInt> BackwardNode::integers() const {
  std::vector<c10::SymInt> all;
  for (const Kept& kept : kept_) {
    if (is_integer(kept.scalar)) all.push_back(kept.scalar.toSymInt());
  }
  all.insert(all.end(), leading_.begin(), leading_.end());
  for (const TensorForm& form : forms())
    all.insert(all.end(), form.shape.begin(), form.shape.end());
  return all;
}

void BackwardNode::compiled_args(torch::dynamo::autograd::CompiledNodeArgs& args) const {
  args.collect(std::uint64_t{reinterpret_cast<std::uintptr_t>(&definition_)});
  for (std::size_t index = 0; index < kept_.size(); ++index) {
    const c10::IValue& scalar = kept_[index].scalar;
    const bool is_output = definition_.wiring.sources[index].kind == Wiring::Source::Kind::kOutput;
    if (keeps_tensor(index)) args.collect(kept_[index].tensor, is_output);
    args.collect(is_integer(scalar) ? std::string("int") : c10::str(scalar));
  }
  args.collect(std::vector<std::uint8_t>(parameters_.begin(), parameters_.end()));
  args.collect(std::uint64_t{leading_.size()});
  for (const TensorForm& form : forms()) {
    args.collect(std::uint64_t{form.shape.size()});
    args.collect(form.options);
  }
  args.collect(integers());
  collect(args, others_);
}

variable_list BackwardNode::apply_with_saved(const variable_list& grads,
                                             torch::dynamo::autograd::SwapSavedVariables& saved) {
  const Targets wanted = targets();
  RecordedBackward function{&definition_,
                            {},
                            {},
                            {leading_.begin(), leading_.end()},
                            num_outputs(),
                            {wanted.begin(), wanted.end()},
                            forms(),
                            fallback_,
                            others_.tensors.size(),
                            others_.scalars};
  torch::jit::Stack arguments;
  add_tensors(saved, others_, arguments);
  for (std::size_t index = 0; index < kept_.size(); ++index) {
    function.kept.push_back(kept_[index].scalar);
    if (!keeps_tensor(index)) continue;
    function.tensor_places.push_back(index);
    saved.before(kept_[index].tensor);
    arguments.emplace_back(kept_[index].tensor.unpack(self()));
    saved.after(kept_[index].tensor);
  }
  const std::size_t tensor_count = arguments.size();
  for (c10::SymInt& integer : integers()) {
    saved.before(integer);
    arguments.emplace_back(integer);
    saved.after(integer);
  }
  return record_call(*this, saved, std::move(function), grads, arguments, tensor_count);
}

void FormulaNode::compiled_args(dynamo::CompiledNodeArgs& args) const { collect(args, saved_); }

variable_list FormulaNode::apply_with_saved(const variable_list& grads,
                                            dynamo::SwapSavedVariables& saved) {
  torch::jit::Stack arguments;
  add_tensors(saved, saved_, arguments);
  const auto function = [formula = saved_.formula, scalars = saved_.scalars, mask = wanted()](
                            const variable_list& seeds, const torch::jit::Stack& tensors) {
    return gradients_of(*formula, operands_from(tensors, scalars), mask, seeds);
  };
  return record_call(*this, saved, function, grads, arguments, arguments.size());
}

}  // namespace opbridge
