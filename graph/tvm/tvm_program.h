// A graph that TVM exported, as a Program.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>

#include "graph/bundle/bundle.h"
#include "graph/bundle/params.h"
#include "graph/runtime/framework.h"
#include "graph/runtime/program.h"
#include "graph/tvm/tvm_plan.h"
#include "kernels/loader/module.h"

namespace opbridge {

class TvmProgram final : public Program {
 public:
  static constexpr std::string_view kKind = "tvm";

  /// All of it but the kernels.
  struct Text {
    std::string graph_json;
    std::string module_name;
    /// The arguments that are weights. Names that the graph lacks are dropped.
    std::set<std::string, std::less<>> weights;
    /// As copy_regions gives them.
    std::string regions;

    static Text read(const Bundle& bundle);
  };

  /// `host` must outlive the program. `name` starts each error message. Only offloaded
  /// regions need `framework`.
  TvmProgram(Text text, std::shared_ptr<const Module> module, const std::string& name,
             const Host& host, const Framework* framework = nullptr);
  /// For kernels that are linked into the process. Such a program cannot be saved.
  TvmProgram(Text text, const TvmKernels& kernels, const std::string& name, const Host& host,
             const Framework* framework = nullptr);

  static std::shared_ptr<const Program> read(const Bundle& bundle, const Framework& framework);

  [[nodiscard]] const Text& text() const { return text_; }
  /// The regions' constants and the linked weights, which no params file can replace.
  [[nodiscard]] std::span<const StoredTensor> built_in() const { return built_in_; }

  [[nodiscard]] const Interface& interface() const override { return interface_; }
  [[nodiscard]] std::shared_ptr<const Executor> executor_for(
      std::span<const DLTensor> arguments) const override;
  [[nodiscard]] std::string_view kind() const override { return kKind; }
  void write(BundleWriter& writer) const override;
  [[nodiscard]] std::string explain() const override;

 private:
  void build(TvmKernels kernels, const std::string& name, const Framework* framework);

  const Host& host_;
  Text text_;
  std::shared_ptr<const Module> module_;
  Interface interface_;
  /// Their data is in `text_` or in the module.
  std::vector<StoredTensor> built_in_;
  std::shared_ptr<const Executor> executor_;
  /// By ordinal, for every GPU but the first.
  mutable std::map<int, std::shared_ptr<const Executor>> other_gpus_;
  mutable std::mutex mutex_;
};

}  // namespace opbridge
