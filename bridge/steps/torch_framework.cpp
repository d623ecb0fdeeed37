#include "bridge/steps/torch_framework.h"

#include <c10/util/Exception.h>
#include <dlfcn.h>

#include "bridge/host/torch_cuda.h"
#include "bridge/host/torch_host.h"
#include "bridge/ops/operator.h"
#include "bridge/ops/registry.h"
#include "bridge/steps/aten_step.h"
#include "bridge/steps/boxed_call.h"
#include "bridge/steps/op_step.h"

namespace opbridge {
namespace {

class TorchFramework final : public Framework {
 public:
  [[nodiscard]] const Host& host() const override { return torch_host(); }
  [[nodiscard]] bool start_gpus() const override { return start_cuda(); }

  [[nodiscard]] OpFacts facts_of(const std::string& op) const override {
    return {find_op(op).schema().returns().size(), is_plain_op(op)};
  }

  [[nodiscard]] std::shared_ptr<const BackendStep> step_for(const Call& call,
                                                            const Extents& extents) const override {
    return call.fills_results ? make_op_step(call, extents) : make_aten_step(call, extents);
  }

  [[nodiscard]] std::optional<OpSource> source_of(const std::string& op) const override {
    const Definition* definition = find_definition(op);
    if (definition == nullptr || !definition->module) return std::nullopt;
    if (definition->module->manifest()) return OpSource{definition->module};
    const Signature& signature = definition->signature;
    return OpSource{definition->module, OpTexts{{signature.name, signature.text}}};
  }

  void register_ops(const OpSource& source, const std::string& space) const override {
    register_module(source.module, space, source.signatures);
  }

  /// The plugin is installed in `lib`, beside `include`.
  [[nodiscard]] std::filesystem::path kit_include() const override {
    Dl_info plugin{};
    dladdr(reinterpret_cast<void*>(&torch_framework), &plugin);
    return std::filesystem::canonical(plugin.dli_fname).parent_path().parent_path() / "include";
  }

  void warn(const std::string& message) const override { TORCH_WARN(message); }
};

}  // namespace

const Framework& torch_framework() {
  static const auto* const framework = new TorchFramework;  // Never destroyed, like the host.
  return *framework;
}

}  // namespace opbridge
