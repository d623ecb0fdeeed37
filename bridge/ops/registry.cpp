#include "bridge/ops/registry.h"

#include <ranges>
#include <set>

#include "bridge/hooks/hooks.h"
#include "bridge/ops/description.h"
#include "bridge/ops/schema.h"
#include "kernels/base/digest.h"
#include "kernels/base/error.h"
#include "kernels/base/fork_gate.h"
#include "kernels/foreign/tvm/tvm_abi.h"

namespace opbridge {
namespace {

using Definitions = std::map<std::string, std::unique_ptr<Definition>>;

/// Traced graphs become Python source, in which these could not follow `torch.ops.`.
bool is_usable_in_python(const std::string& name) {
  constexpr std::string_view kTaken =
      " False None True and as assert async await break class continue def del elif else except"
      " finally for from global if import in is lambda nonlocal not or pass raise return try while"
      " with yield name _dir ";
  return !name.starts_with("__") && kTaken.find(" " + name + " ") == std::string_view::npos;
}

void check_namespace(const std::string& space) {
  constexpr std::string_view kTaken =
      " _ aten prim prims higher_order opbridge load_library loaded_libraries import_module ";
  if (!is_identifier(space)) {
    refuse("'", space, "' cannot name a namespace. Use ASCII letters, digits and underscores.");
  }
  if (!is_usable_in_python(space) || kTaken.find(" " + space + " ") != std::string_view::npos) {
    refuse("the namespace '", space, "' is reserved. Choose another.");
  }
}

std::vector<Signature> signatures_of(const Module& module, const std::optional<OpTexts>& ops) {
  if (const auto& manifest = module.manifest()) {
    if (ops) refuse(module.name(), ": it carries its own signatures. Leave out 'ops'.");
    if (manifest->ops.empty()) refuse(module.name(), ": it exports no op. Add an OPBRIDGE_EXPORT.");
    return manifest->ops;
  }
  if (!ops || ops->empty()) {
    refuse(module.name(), ": it has no manifest. Export its kernels with OPBRIDGE_EXPORT, or give ",
           "their signatures as 'ops'.");
  }
  std::vector<Signature> signatures;
  for (const auto& [name, text] : *ops) {
    Signature& signature = signatures.emplace_back(parse_signature(name, text));
    if (!signature.states_alignment) signature.alignment = tvm_alignment(module.library().image());
    if (!signature.dynamic_variables.empty()) {
      refuse(name, ": its kernel would size an output through the context, which only a module ",
             "with a manifest gets. Add a manifest, or return a bound and a count.");
    }
    if (signature.name == name) continue;
    refuse(name, ": its signature starts with another name, ", signature.name, ". Remove that; to ",
           "call a kernel of that name, end with '= ", signature.name, "'.");
  }
  return signatures;
}

[[noreturn]] void refuse_without_kernel(const Definition& definition) {
  constexpr std::size_t kMostListed = 20;
  std::vector<std::string> names = definition.module->kernel_names();
  if (names.size() > kMostListed) {
    names.resize(kMostListed);
    names.emplace_back("...");
  }
  refuse(definition.name, ": ", definition.module->name(), " has no kernel named ",
         definition.signature.symbol, ", alone or followed by a dtype and rank for each tensor.\n",
         "  It exports: ", join(names));
}

std::unique_ptr<Definition> new_definition(const std::string& space,
                                           const std::shared_ptr<const Module>& module,
                                           Signature signature) {
  const std::string name = concat(space, "::", signature.name);
  if (!is_usable_in_python(signature.name)) refuse(name, ": that name is reserved. Rename the op.");
  return std::make_unique<Definition>(name, module, std::move(signature));
}

Definitions define(const std::shared_ptr<const Module>& module, const std::string& space,
                   const std::optional<OpTexts>& ops) {
  Definitions definitions;
  for (Signature& signature : signatures_of(*module, ops)) {
    std::unique_ptr<Definition> definition = new_definition(space, module, std::move(signature));
    if (definition->variants.list().empty()) refuse_without_kernel(*definition);
    definitions.emplace(definition->name, std::move(definition));
  }
  return definitions;
}

/// With the same kernels, and not yet wired.
std::unique_ptr<Definition> copy_of(const Definition& old) {
  auto copy = std::make_unique<Definition>(old.name, old.module, old.signature);
  copy->python_kernels = old.python_kernels;
  return copy;
}

/// The first op of the chain `op`, `op_backward`, `op_backward_backward`.
std::string_view head_of(std::string_view op) {
  constexpr std::string_view kSuffix = "_backward";
  while (op.ends_with(kSuffix)) op.remove_suffix(kSuffix.size());
  return op;
}

bool is_unchanged(const Definition& old, const Definition& now) {
  const auto in_python = [](const Definition& each) {
    return std::pair(each.python_kernels[0] != nullptr, each.python_kernels[1] != nullptr);
  };
  return old.module == now.module && old.contract == now.contract &&
         in_python(old) == in_python(now);
}

void wire_backwards(const Definitions& definitions) {
  // Last to first, so that each backward is complete before its forward.
  for (const auto& [name, forward] : definitions | std::views::reverse) {
    forward->contract = forward->signature.text;
    const auto backward = definitions.find(name + "_backward");
    if (backward == definitions.end()) continue;
    forward->wiring = wire(forward->signature, backward->second->signature);
    forward->contract += "\n" + backward->second->contract;
  }
  for (const auto& [name, definition] : definitions) {
    definition->splits_rows |= definition->signature.rowwise;
    const auto backward = definitions.find(name + "_backward");
    if (backward == definitions.end()) continue;
    backward->second->splits_rows = definition->splits_rows && definition->wiring.follows_rows;
  }
}

class Registry {
 public:
  /// Returns whether the kernels behind an existing op changed.
  bool install_module(const std::string& space, Definitions definitions) {
    const ForkGate lock;
    for (const auto& [name, definition] : definitions) keep_python_kernels(*definition);
    add_relatives(definitions, /*from_modules=*/false);
    return install(space, std::move(definitions), /*is_forced=*/false);
  }

  /// As `install_module`, for an op that has none. Its kernel, if any, is for one device.
  bool install_python(const std::string& space, std::unique_ptr<Definition> definition) {
    const ForkGate lock;
    const std::array<PythonKernel, 2> added = definition->python_kernels;
    const Definition* old = current(definition->name);
    if (old != nullptr && is_same_text(old->signature.text, definition->signature.text)) {
      if (!added[0] && !added[1]) return false;
      definition = copy_of(*old);
      definition->python_kernels[added[1] ? 1 : 0] = added[added[1] ? 1 : 0];
    } else if (old != nullptr && old->module) {
      refuse(old->name, ": its module has another signature. Use that one, or a new namespace. ",
             "`@lib.", old->signature.name,
             ".formula` needs none.\n  module: ", old->signature.text,
             "\n  given:  ", definition->signature.text);
    }
    Definitions definitions;
    definitions.emplace(definition->name, std::move(definition));
    add_relatives(definitions, /*from_modules=*/true);
    return install(space, std::move(definitions), /*is_forced=*/true);
  }

  Operator& at(const std::string& name) {
    const ForkGate lock;
    if (current(name) == nullptr) refuse(name, ": no module that opbridge loaded has this op.");
    return operators_.at(name);
  }

  /// As JSON: the digest of every signature in force, whatever order they were loaded in, and the
  /// plain ops of one namespace.
  std::string state(const std::string& space, bool reloaded) {
    const ForkGate lock;
    std::string all = hook_sources();  // They too decide what is traced.
    nlohmann::json ops = nlohmann::json::array();
    for (const auto& [name, op] : operators_) {
      const Definition* definition = op.definition;
      if (definition == nullptr) continue;
      all += name + definition->contract + '\0';
      // Where no module has a kernel, a trace may hold the formula in the op's place.
      all += describe_kernels(*definition).dump();
      if (!name.starts_with(space + "::")) continue;
      for (const Declaration& declaration : declarations_of(space, definition->signature)) {
        if (declaration.role == Declaration::Role::kPlain)
          ops.push_back(describe_for_hooks(*definition, declaration));
      }
    }
    return nlohmann::json{{"digest", digest_of(all)}, {"reloaded", reloaded}, {"ops", ops}}.dump();
  }

  const Definition* find(const std::string& name) {
    const ForkGate lock;
    for (const auto& [own_name, op] : operators_) {
      if (op.declared.contains(name)) return op.definition;
    }
    return nullptr;
  }

 private:
  [[nodiscard]] const Definition* current(const std::string& name) const {
    const auto found = operators_.find(name);
    return found == operators_.end() ? nullptr : found->second.definition.load();
  }

  /// Those for the devices that the module does not serve.
  void keep_python_kernels(Definition& definition) const {
    const Definition* old = current(definition.name);
    if (old == nullptr || !is_same_text(old->signature.text, definition.signature.text)) return;
    definition.python_kernels = old->python_kernels;
    for (const Variants::Listed& variant : definition.variants.list())
      definition.python_kernels[variant.cuda] = nullptr;
  }

  /// Adds the other ops of each chain of backwards, so that all are wired afresh.
  void add_relatives(Definitions& definitions, bool from_modules) const {
    std::set<std::string> heads;
    for (const auto& [name, definition] : definitions) heads.emplace(head_of(name));
    for (const auto& [name, op] : operators_) {
      const Definition* old = op.definition;
      if (old != nullptr && (from_modules || !old->module) && !definitions.contains(name) &&
          heads.contains(std::string(head_of(name))))
        definitions.emplace(name, copy_of(*old));
    }
  }

  bool install(const std::string& space, Definitions definitions, bool is_forced) {
    wire_backwards(definitions);
    std::set<std::string> claimed;
    for (const auto& [name, definition] : definitions) {
      for (const Declaration& declaration : declarations_of(space, definition->signature)) {
        check(declaration, name, claimed);
      }
    }
    for (const auto& [name, definition] : definitions) {
      Operator& op = operators_[name];
      if (op.name.empty()) op.name = name;
      for (const Declaration& declaration : declarations_of(space, definition->signature)) {
        if (!op.declared.insert(declaration.schema.name()).second) continue;
        const c10::OperatorHandle handle = declare(declaration, op);
        if (declaration.role != Declaration::Role::kPlain) continue;
        (declaration.returns_saved ? op.with_saved : op.handle) = handle;
      }
    }
    return publish(space, definitions, is_forced);
  }

  void check(const Declaration& declaration, const std::string& owner,
             std::set<std::string>& claimed) const {
    const c10::FunctionSchema& schema = declaration.schema;
    const auto existing = c10::Dispatcher::singleton().findSchema(schema.operator_name());
    const auto op = operators_.find(owner);
    const bool is_ours = op != operators_.end() && op->second.declared.contains(schema.name());
    if (!claimed.insert(schema.name()).second || (existing && !is_ours)) {
      refuse(schema.name(), ": another op already has this name. Use a new namespace.");
    }
    if (existing && existing->schema() != schema) {
      refuse(owner, ": its schema has changed, and PyTorch cannot replace one. Load the module ",
             "under a new namespace, or restart the process.\n  was: ", existing->schema(),
             "\n  now: ", schema);
    }
    const auto agrees = [&](at::Tag tag) {
      return existing->hasTag(tag) == (std::ranges::count(declaration.tags(), tag) != 0);
    };
    if (existing && !(agrees(at::Tag::nondeterministic_seeded) &&
                      agrees(at::Tag::dynamic_output_shape) && agrees(at::Tag::cudagraph_unsafe))) {
      refuse(owner,
             ": it has gained or lost an rng or a dyn extent, or @nocapture, and PyTorch cannot ",
             "replace an op. Load the module under a new namespace, or restart the process.");
    }
  }

  bool publish(const std::string& space, Definitions& definitions, bool is_forced) {
    bool changed = false;
    std::set<const Module*> replaced;
    for (auto& [name, definition] : definitions) {
      Operator& op = operators_.at(name);
      if (const Definition* old = op.definition) {
        if (!is_forced && is_unchanged(*old, *definition)) continue;
        if (old->module && old->module != definition->module) replaced.insert(old->module.get());
        changed = true;
      }
      definition->op = &op;
      if (definitions.contains(name + "_backward")) {
        definition->backward = &operators_.at(name + "_backward");
      }
      op.definition = kept_.emplace_back(std::move(definition)).get();
    }
    // What is left of a replaced module would go on running old code.
    for (auto& [name, op] : operators_) {
      const Definition* old = op.definition;
      if (old != nullptr && name.starts_with(space + "::") &&
          replaced.contains(old->module.get())) {
        op.definition = nullptr;
      }
    }
    return changed;
  }

  std::map<std::string, Operator> operators_;
  std::vector<std::unique_ptr<Definition>> kept_;
};

Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

}  // namespace

const Definition* find_definition(const std::string& op) { return registry().find(op); }

OpTexts register_module(const std::shared_ptr<const Module>& module, const std::string& space,
                        const std::optional<OpTexts>& ops) {
  check_namespace(space);
  Definitions definitions = define(module, space, ops);
  OpTexts texts;
  for (const auto& [name, definition] : definitions) {
    texts.emplace(definition->signature.name, definition->signature.text);
  }
  const bool reloaded = registry().install_module(space, std::move(definitions));
  run_hooks([&] { return registry().state(space, reloaded); });
  return texts;
}

std::string define_op(const std::string& space, const std::string& default_name,
                      const std::string& text, const PythonKernel& kernel, bool cuda) {
  check_namespace(space);
  auto definition = new_definition(space, nullptr, parse_signature(default_name, text));
  if (kernel && !definition->signature.dynamic_variables.empty()) {
    refuse(definition->name, ": a Python kernel cannot size a dyn output. Return a bound and a ",
           "count, or write the op as a formula.");
  }
  definition->python_kernels[cuda] = kernel;
  std::string defined = definition->signature.text;
  const bool reloaded = registry().install_python(space, std::move(definition));
  run_hooks([&] { return registry().state(space, reloaded); });
  return defined;
}

void set_formula(const std::string& op, std::shared_ptr<const Formula> formula, bool is_news) {
  registry().at(op).set_formula(std::move(formula));
  if (is_news) run_hooks([&] { return registry().state(op.substr(0, op.find("::")), true); });
}

}  // namespace opbridge
