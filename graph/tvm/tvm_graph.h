// TVM's graph JSON, in every spelling from NNVM to TVM 0.19, as checked and typed structures.
#pragma once

#include <dlpack/dlpack.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/base/source.h"

namespace opbridge {

/// Every position in it is in range, and every kernel reads only arguments and earlier results.
struct TvmGraph {
  /// One output of one node.
  struct Entry {
    /// In TVM's codes.
    DLDataType dtype;
    std::vector<std::int64_t> shape;
    std::uint64_t bytes;
    std::uint32_t node;
    /// A position in `pool_bytes`.
    std::uint32_t pool;
    /// As the file has it, which is how a library names its linked weights.
    std::int64_t storage_id;
    /// A DLDeviceType, or 0 if the file does not say.
    std::int64_t device_type;
  };

  struct Node {
    std::string name;
    /// Empty for an argument.
    std::string function;
    /// Whether the kernel takes every tensor as one-dimensional.
    bool flatten = false;
    /// Positions in `entries`.
    std::vector<std::uint32_t> inputs;
    std::uint32_t first_output = 0;
    std::uint32_t output_count = 1;

    [[nodiscard]] bool is_argument() const { return function.empty(); }
  };

  /// In the order of execution.
  std::vector<Node> nodes;
  std::vector<Entry> entries;
  /// Both are positions in `entries`. The arguments are inputs and weights, with distinct names.
  std::vector<std::uint32_t> arguments;
  std::vector<std::uint32_t> heads;
  /// The size of the largest entry in each.
  std::vector<std::uint64_t> pool_bytes;
  /// Any storage scope, such as `global.texture`, that is not plain memory.
  std::string special_scope;

  [[nodiscard]] const std::string& name_of(std::uint32_t entry) const {
    return nodes[entries[entry].node].name;
  }
};

/// Throws Error, naming `name` and the place in the JSON, if the text is not a consistent graph.
[[nodiscard]] TvmGraph parse_tvm_graph(std::string_view text, const std::string& name);

/// Refuses text that is past the limit before it reads any.
[[nodiscard]] std::string read_graph_text(const Source& source);

}  // namespace opbridge
