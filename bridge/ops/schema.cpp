#include "bridge/ops/schema.h"

#include <torch/library.h>

#include "kernels/base/error.h"

namespace opbridge {
namespace {

c10::Argument argument_for(const Parameter& parameter, bool defaults_to_none) {
  std::optional<c10::IValue> fallback;
  if (parameter.default_value) std::visit([&](auto x) { fallback = x; }, *parameter.default_value);
  const auto scalar = [&](const c10::TypePtr& type, const c10::TypePtr& real_type) {
    return c10::Argument(parameter.name, type, real_type, std::nullopt, fallback);
  };
  switch (parameter.kind) {
    case Parameter::Kind::kInt:
      return scalar(c10::IntType::get(), c10::SymIntType::get());
    case Parameter::Kind::kFloat:
      return scalar(c10::FloatType::get(), c10::FloatType::get());
    case Parameter::Kind::kBool:
      return scalar(c10::BoolType::get(), c10::BoolType::get());
    case Parameter::Kind::kTensor:
      break;
  }
  std::optional<c10::AliasInfo> alias;
  if (parameter.mut) {
    const std::set<std::string> own_set{"alias::" + parameter.name};
    alias.emplace(/*is_write=*/true, own_set, own_set);
  }
  if (defaults_to_none) fallback = c10::IValue();
  const c10::TypePtr type = parameter.optional ? c10::TypePtr(c10::OptionalType::ofTensor())
                                               : c10::TypePtr(c10::TensorType::get());
  return {parameter.name, type, std::nullopt, fallback, /*kwarg_only=*/false, alias};
}

class BoxedKernel final : public c10::OperatorKernel {
 public:
  using Body = void (*)(const Invocation&);

  BoxedKernel(const Operator& op, bool returns_saved, Body body)
      : op_(op), returns_saved_(returns_saved), body_(body) {}

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) const {
    const Definition* definition = op_.definition.load(std::memory_order_acquire);
    if (definition == nullptr) {
      refuse(op_.name, ": its module was reloaded, and no longer has this op.");
    }
    body_({*definition, handle, keys, *stack, returns_saved_});
  }

 private:
  const Operator& op_;
  bool returns_saved_;
  Body body_;
};

}  // namespace

std::vector<c10::FunctionSchema> schemas_of(const std::string& space, const Signature& signature) {
  std::vector<c10::Argument> arguments;
  bool rest_have_defaults = true;
  for (std::size_t index = signature.input_count; index-- > 0;) {
    const Parameter& parameter = signature.parameters[index];
    rest_have_defaults &= parameter.optional || parameter.default_value.has_value();
    arguments.insert(arguments.begin(), argument_for(parameter, rest_have_defaults));
  }
  // An optional output is a plain Tensor that may be undefined, as in ATen's own backwards.
  const auto outputs = std::span(signature.parameters).subspan(signature.input_count);
  const auto returned = static_cast<std::size_t>(std::count_if(
      outputs.begin(), outputs.end(), [](const Parameter& output) { return !output.saved; }));
  std::vector<c10::FunctionSchema> schemas;
  schemas.emplace_back(concat(space, "::", signature.name), "", arguments,
                       std::vector<c10::Argument>(returned));
  if (returned != outputs.size()) {
    schemas.emplace_back(concat(space, "::_", signature.name, "_with_saved"), "", arguments,
                         std::vector<c10::Argument>(outputs.size()));
  }
  return schemas;
}

c10::OperatorHandle declare(const c10::FunctionSchema& schema, const Operator& op) {
  using enum c10::DispatchKey;
  const std::string& name = schema.name();
  // Destroying a library would leave Python's handles to its ops dangling.
  static auto& libraries = *new std::vector<torch::Library>;
  torch::Library& library = libraries.emplace_back(
      torch::Library::FRAGMENT, name.substr(0, name.find("::")), std::nullopt, __FILE__, __LINE__);
  const std::vector<at::Tag> tags{at::Tag::pt2_compliant_tag};
  library.def(c10::FunctionSchema(schema), tags);

  const auto implement = [&](c10::DispatchKey key, BoxedKernel::Body body) {
    library.impl(name.c_str(), key,
                 torch::CppFunction::makeFromBoxedFunctor(
                     std::make_unique<BoxedKernel>(op, name != op.name, body)));
  };
  implement(CPU, run_kernel);
  implement(CUDA, run_kernel);
  implement(Meta, run_meta);
  implement(Autograd, run_autograd);
  implement(AutocastCPU, run_autocast);
  implement(AutocastCUDA, run_autocast);
  implement(FuncTorchBatched, run_batched);
  if (schema.is_mutable()) implement(ADInplaceOrView, run_in_place);
  return c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "");
}

}  // namespace opbridge
