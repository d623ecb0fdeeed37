// BackwardNode under compiled autograd, which first keys its cache by a node's state and then
// records the node as a function of tensors and integers. All other state is a constant in both.
#include <torch/csrc/dynamo/compiled_autograd.h>

#include "bridge/ops/backward_node.h"

namespace opbridge {

using torch::autograd::variable_list;

namespace {

bool is_integer(const c10::IValue& value) { return value.isInt() || value.isSymInt(); }

/// The function that is recorded. It holds no tensor, and only the ranks of its sizes count.
struct RecordedBackward {
  const Definition* definition;
  torch::jit::Stack kept;
  std::vector<std::size_t> tensor_places;
  c10::SymDimVector leading;
  std::size_t edge_count;
  std::vector<Backward::Target> targets;
  std::vector<TensorForm> forms;

  /// `arguments` are the tensors, and then what BackwardNode::integers gives.
  variable_list operator()(const variable_list& grads, const torch::jit::Stack& arguments) const {
    RecordedBackward run = *this;
    auto next = arguments.begin();
    for (const std::size_t place : tensor_places) run.kept[place] = *next++;
    for (c10::IValue& value : run.kept) {
      if (is_integer(value)) value = *next++;
    }
    for (c10::SymInt& size : run.leading) size = next++->toSymInt();
    for (TensorForm& form : run.forms) {
      for (c10::SymInt& size : form.shape) size = next++->toSymInt();
    }
    return differentiate({*definition, std::move(run.kept), run.leading, edge_count, targets,
                          [&](std::size_t output) { return run.forms[output]; },
                          [&](std::size_t edge) { return run.forms[grads.size() + edge]; }},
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
}

variable_list BackwardNode::apply_with_saved(const variable_list& grads,
                                             torch::dynamo::autograd::SwapSavedVariables& saved) {
  namespace dynamo = torch::dynamo::autograd;
  const Targets wanted = targets();
  RecordedBackward function{&definition_,
                            {},
                            {},
                            {leading_.begin(), leading_.end()},
                            num_outputs(),
                            {wanted.begin(), wanted.end()},
                            forms()};
  torch::jit::Stack arguments;
  for (std::size_t index = 0; index < kept_.size(); ++index) {
    function.kept.push_back(kept_[index].scalar);
    if (!keeps_tensor(index)) continue;
    function.tensor_places.push_back(index);
    saved.before(kept_[index].tensor);
    arguments.emplace_back(kept_[index].tensor.unpack(self()));
    saved.after(kept_[index].tensor);
  }
  std::vector<c10::TypePtr> types(arguments.size(), c10::TensorType::get());
  for (c10::SymInt& integer : integers()) {
    saved.before(integer);
    arguments.emplace_back(integer);
    saved.after(integer);
  }
  types.resize(arguments.size(), c10::SymIntType::get());

  const auto& compiler = dynamo::getPyCompilerInterface();
  const std::string bound =
      compiler->bind_function(saved.get_py_compiler(), "opbridge_backward", std::move(function),
                              types, /*is_custom_function=*/true, /*is_traceable=*/true);
  using Metadata = std::vector<std::optional<torch::autograd::InputMetadata>>;
  return compiler->call_function(
      saved.get_py_compiler(), "apply_functional", bound, grads, arguments,
      dynamo::IValuePacker<Metadata>::pack(dynamo::get_input_metadata(next_edges())));
}

}  // namespace opbridge
