// A graph that was imported from PyTorch, as a Program.
#pragma once

#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "graph/codegen/kernel_set.h"
#include "graph/executor/program.h"
#include "graph/format/bundle.h"
#include "graph/passes/pipeline.h"

namespace opbridge {

/// A bundle holds the graph as it was imported, and the passes run again when it is opened. So it
/// depends on no choice that a pass makes, and on no processor: the stored code is only a cache.
class CompiledProgram final : public Program {
 public:
  static constexpr std::string_view kKind = "compiled";

  struct Imported {
    /// As read_graph takes them.
    std::string json;
    std::vector<Constant> constants;
    std::vector<std::size_t> constant_bytes;
  };

  /// `framework` must outlive the program, here and below.
  CompiledProgram(Imported imported, const Framework& framework, const PassWatcher& watch = {});
  CompiledProgram(const Bundle& bundle, const Framework& framework);

  /// The graph in a bundle, without its constants' data. No code is loaded.
  [[nodiscard]] static Graph outline(const Bundle& bundle);

  [[nodiscard]] const Interface& interface() const override { return interface_; }
  [[nodiscard]] std::shared_ptr<const Executor> executor_for(
      std::span<const DLTensor> arguments) const override;
  [[nodiscard]] std::string_view kind() const override { return kKind; }
  void write(BundleWriter& writer) const override;
  [[nodiscard]] std::string explain() const override;

 private:
  struct Planned {
    Extents extents;
    std::shared_ptr<const Executor> executor;
  };

  void load_ops(const Bundle& bundle);
  void compile(Graph graph, const Bundle* bundle, const PassWatcher& watch);
  void describe();
  [[nodiscard]] Planned plan(Extents extents) const;

  const Framework& framework_;
  Imported imported_;
  /// If set, the plain constants are left in this file, and `imported_` has none.
  std::optional<StoredSection> stored_constants_;
  /// For each op of the imported graph that is not ATen's, the name that is called for it.
  std::map<std::string, std::string> ops_;
  Graph graph_;
  KernelSet kernels_;
  Interface interface_;
  std::shared_ptr<ArenaPool> arenas_;

  /// Set if no input's shape can vary.
  std::shared_ptr<const Executor> only_executor_;
  mutable std::mutex mutex_;
  /// The last one used comes first.
  mutable std::list<Planned> recent_;
};

}  // namespace opbridge
