#include "bridge/ops/schema.h"

#include <torch/library.h>

#include <ranges>

#include "kernels/base/error.h"

namespace opbridge {
namespace {

/// As TorchScript sees it, or else as the dispatcher does, for which an int is symbolic.
c10::TypePtr type_of(const Parameter& parameter, bool symbolic) {
  using enum Parameter::Kind;
  c10::TypePtr type =
      parameter.list ? c10::TypePtr(c10::ListType::ofTensors()) : c10::TensorType::get();
  if (parameter.kind == kInt)
    type = symbolic ? c10::TypePtr(c10::SymIntType::get()) : c10::IntType::get();
  if (parameter.kind == kFloat) type = c10::FloatType::get();
  if (parameter.kind == kBool) type = c10::BoolType::get();
  if (parameter.kind == kChoice) type = c10::StringType::get();
  if (!parameter.items.empty()) type = c10::ListType::create(type);
  return parameter.optional ? c10::OptionalType::create(type) : type;
}

c10::IValue boxed(const Literal& literal) {
  return std::visit([](auto x) { return c10::IValue(x); }, literal);
}

c10::IValue default_of(const Parameter& parameter) {
  if (!parameter.default_value) return {};
  if (!parameter.items.empty()) {
    c10::impl::GenericList list(type_of(parameter, false)->containedType(0));
    for (const Parameter::Item& item : parameter.items) list.push_back(boxed(item.default_value));
    return list;
  }
  const c10::IValue value = boxed(*parameter.default_value);
  return parameter.choices.empty() ? value : parameter.choices[value.toInt()];
}

c10::Argument argument_for(const Parameter& parameter, bool has_default) {
  std::optional<c10::AliasInfo> alias;
  if (parameter.mut) {
    const std::set<std::string> own_set{"alias::" + parameter.name};
    alias.emplace(/*is_write=*/true, own_set, own_set);
  }
  if (alias && parameter.list) {  // Tensor(a!)[], as PyTorch's parser has it.
    c10::AliasInfo of_list;
    of_list.setIsWrite(true);
    of_list.addContainedType(*alias);
    alias = of_list;
  }
  return {parameter.name,
          type_of(parameter, false),
          type_of(parameter, true),
          parameter.items.empty() ? std::nullopt : std::optional<int>(parameter.items.size()),
          has_default ? std::optional(default_of(parameter)) : std::nullopt,
          /*kwarg_only=*/false,
          alias};
}

std::vector<c10::Argument> arguments_of(const Signature& signature, Declaration::Role role) {
  std::vector<c10::Argument> arguments;
  bool rest_have_defaults = true;
  for (std::size_t index = signature.input_count; index-- > 0;) {
    const Parameter& parameter = signature.parameters[index];
    if (parameter.random && role == Declaration::Role::kRandom) continue;
    rest_have_defaults &= parameter.optional || parameter.default_value.has_value();
    arguments.insert(arguments.begin(), argument_for(parameter, rest_have_defaults));
  }
  if (role != Declaration::Role::kSized) return arguments;
  for (const std::size_t variable : signature.dynamic_variables | std::views::reverse) {
    const Parameter symbol{.name = signature.variables[variable], .kind = Parameter::Kind::kInt};
    arguments.insert(arguments.begin(), argument_for(symbol, false));
  }
  return arguments;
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

std::vector<at::Tag> Declaration::tags() const {
  std::vector<at::Tag> all{at::Tag::pt2_compliant_tag};
  if (role == Role::kRandom) all.push_back(at::Tag::nondeterministic_seeded);
  if (!sized_twin.empty()) all.push_back(at::Tag::dynamic_output_shape);
  if (no_capture) all.push_back(at::Tag::cudagraph_unsafe);
  return all;
}

std::vector<Declaration> declarations_of(const std::string& space, const Signature& signature) {
  using enum Declaration::Role;
  const auto outputs = std::span(signature.parameters).subspan(signature.input_count);
  const auto saved = static_cast<std::size_t>(std::ranges::count(outputs, true, &Parameter::saved));
  const auto name = [&](const std::string& suffix) {
    return concat(space, suffix.empty() ? "::" : "::_", signature.name, suffix);
  };
  std::vector<Declaration> all;
  const auto add = [&](const std::string& suffix, Declaration::Role role, bool returns_saved) {
    // An optional output is a plain Tensor that may be undefined, as in ATen's own backwards.
    const std::vector<c10::Argument> results(outputs.size() - (returns_saved ? 0 : saved));
    all.push_back({{name(suffix), "", arguments_of(signature, role), results},
                   role,
                   returns_saved,
                   signature.no_capture});
  };
  const auto add_plain = [&](const std::string& suffix, bool returns_saved) {
    add(suffix, kPlain, returns_saved);
    if (signature.dynamic_variables.empty()) return;
    all.back().sized_twin = name(suffix + "_sized");
    add(suffix + "_sized", kSized, returns_saved);
  };
  if (signature.has_random) add("", kRandom, false);
  add_plain(signature.has_random ? "_with_rng" : "", false);
  if (std::ranges::any_of(outputs, [](const Parameter& y) { return y.optional && !y.saved; })) {
    std::ranges::find(all, kPlain, &Declaration::role)->filled_twin = name("_filled");
    add("_filled", kFilled, false);
  }
  if (saved != 0) add_plain("_with_saved", true);
  return all;
}

c10::OperatorHandle declare(const Declaration& declaration, const Operator& op) {
  using enum c10::DispatchKey;
  const c10::FunctionSchema& schema = declaration.schema;
  const std::string& name = schema.name();
  // Destroying a library would leave Python's handles to its ops dangling.
  static auto& libraries = *new std::vector<torch::Library>;
  torch::Library& library = libraries.emplace_back(
      torch::Library::FRAGMENT, name.substr(0, name.find("::")), std::nullopt, __FILE__, __LINE__);
  const std::vector<at::Tag> tags = declaration.tags();
  library.def(c10::FunctionSchema(schema), tags);

  const auto implement = [&](c10::DispatchKey key, BoxedKernel::Body body) {
    library.impl(name.c_str(), key,
                 torch::CppFunction::makeFromBoxedFunctor(
                     std::make_unique<BoxedKernel>(op, declaration.returns_saved, body)));
  };
  if (declaration.role == Declaration::Role::kRandom) {
    implement(CompositeImplicitAutograd, run_random);
    implement(FuncTorchVmapMode, run_random);
    implement(AutocastCPU, run_random_autocast);
    implement(AutocastCUDA, run_random_autocast);
  } else if (declaration.role == Declaration::Role::kSized) {
    implement(Meta, run_meta);
  } else if (declaration.role == Declaration::Role::kFilled) {
    implement(CPU, run_filled);
    implement(CUDA, run_filled);
  } else {
    implement(CPU, run_kernel);
    implement(CUDA, run_kernel);
    if (declaration.sized_twin.empty()) implement(Meta, run_meta);
    implement(Autograd, run_autograd);
    implement(AutocastCPU, run_autocast);
    implement(AutocastCUDA, run_autocast);
    implement(FuncTorchBatched, run_batched);
    implement(Negative, run_resolved);
    implement(Conjugate, run_resolved);
    if (schema.is_mutable()) implement(ADInplaceOrView, run_in_place);
  }
  return c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "");
}

}  // namespace opbridge
