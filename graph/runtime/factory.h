// Opens a graph from any of its files, and saves one.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "graph/bundle/bundle.h"
#include "graph/bundle/params.h"
#include "graph/runtime/program.h"
#include "kernels/loader/module.h"

namespace opbridge {

class Framework;

/// A program, and where its weights' values are. They are read when asked for, straight into place.
struct Factory {
  std::shared_ptr<const Program> program;
  /// One for each of the program's weights, checked against it. Empty for a bundle without them.
  std::vector<StoredTensor> weights;
};

/// By the kind of bundle that each reads.
using ProgramReaders =
    std::map<std::string, std::shared_ptr<const Program> (*)(const Bundle&, const Framework&),
             std::less<>>;

struct GraphFiles {
  /// A bundle, a library that TVM exported, or graph JSON. Which one is told from its first bytes.
  std::filesystem::path graph;
  /// The kernels for graph JSON.
  std::optional<std::filesystem::path> module;
  /// Adds to and replaces the weights that `graph` holds.
  std::optional<std::filesystem::path> params;
};

/// `framework` must outlive the result, here and below.
[[nodiscard]] Factory open_graph(const GraphFiles& files, const ProgramReaders& readers,
                                 const Framework& framework);
[[nodiscard]] Factory open_bundle(const Source& source, const ProgramReaders& readers,
                                  const Framework& framework);

/// As Module::open, with any device code that TVM embedded in the library.
[[nodiscard]] std::shared_ptr<const Module> open_module(const std::filesystem::path& path);
[[nodiscard]] std::shared_ptr<const Module> open_module(const Source& file);

/// The graph of a TVM system library that is linked into this process.
[[nodiscard]] Factory open_system_graph(const std::string& prefix, const Framework& framework);

/// Throws Error, naming both, unless `tensor` has the dtype and shape of `argument`.
void check_stored(const StoredTensor& tensor, const Program::Argument& argument);

/// On the CPU, and aligned well enough for any kernel to read in place.
[[nodiscard]] Buffer read_stored(const StoredTensor& tensor, const Host& host);

/// Borrows from `program`. Pass the result the weights, or it describes the code alone.
[[nodiscard]] BundleWriter bundle_of(const Program& program);

/// `data` is compact and on the CPU, with one item for each weight. The writer borrows it.
void write_weights(const Program& program, std::span<const void* const> data, BinaryWriter& writer);

}  // namespace opbridge
