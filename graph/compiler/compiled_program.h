// A graph that was imported from PyTorch, as a Program.
#pragma once

#include <list>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "graph/compiler/lookup_tables.h"
#include "graph/compiler/prepared_graph.h"
#include "graph/runtime/program.h"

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
  CompiledProgram(const CompiledProgram&) = delete;
  CompiledProgram& operator=(const CompiledProgram&) = delete;
  ~CompiledProgram() override;

  /// The graph in a bundle, without its constants' data. No code is loaded.
  [[nodiscard]] static Graph outline(const Bundle& bundle);

  [[nodiscard]] const Interface& interface() const override { return interface_; }
  [[nodiscard]] std::shared_ptr<const Executor> executor_for(
      std::span<const DLTensor> arguments) const override;
  [[nodiscard]] std::string_view kind() const override { return kKind; }
  void write(BundleWriter& writer) const override;
  void write_spare_code(BundleWriter& writer) const override;
  [[nodiscard]] std::string explain() const override;

 private:
  struct Planned {
    Extents extents;
    std::shared_ptr<const PreparedGraph> graph;
    std::shared_ptr<const Executor> executor;
  };

  /// The model as it was traced with some axes of length 0 or 1. It is prepared when a run first
  /// needs it, since it packs the constants again.
  struct Alternative {
    std::string json;
    Graph sizes;
    /// A bundle with its kernels, or nothing.
    std::string code;
    mutable std::shared_ptr<const PreparedGraph> prepared;
  };

  static std::shared_ptr<ArenaPool> shared_arenas();
  void load_ops(const Bundle& bundle);
  void compile(Graph graph, const UnreadConstants& unread, const Bundle* bundle,
               const PassWatcher& watch);
  void list_ops(const Graph& graph);
  /// With this program's name, device and ops.
  [[nodiscard]] Graph localize(Graph graph) const;
  void add_alternative(std::string json, const Bundle* bundle);
  [[nodiscard]] std::shared_ptr<const PreparedGraph> prepared(const Alternative& alternative,
                                                              bool keep) const;
  [[nodiscard]] std::shared_ptr<const PreparedGraph> graph_for(const Extents& extents) const;
  [[nodiscard]] Planned plan(Extents extents) const;

  const Framework& framework_;
  Imported imported_;
  /// If set, the plain constants are left in this file, and `imported_` has none.
  std::optional<StoredSection> stored_constants_;
  /// For each op of the imported graph that is not ATen's, the name that is called for it.
  std::map<std::string, std::string> ops_;
  /// The imported graph without its nodes.
  Graph sizes_;
  std::shared_ptr<const PreparedGraph> main_;
  std::vector<Alternative> alternatives_;
  Interface interface_;
  std::shared_ptr<ArenaPool> arenas_ = shared_arenas();

  /// Set if no input's shape can vary.
  std::shared_ptr<const Executor> only_executor_;
  /// The last one used comes first.
  mutable std::list<Planned> recent_;
};

}  // namespace opbridge
