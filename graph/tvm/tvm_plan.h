// Turns a TVM graph into a Plan.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>

#include "graph/runtime/plan.h"
#include "graph/tvm/tvm_graph.h"

namespace opbridge {

class TvmRegion;

/// Where a graph's kernels come from.
struct TvmKernels {
  /// For messages.
  std::string name;
  std::function<std::optional<Kernel>(const std::string& function)> find;
  std::size_t alignment = kAlignment;
  /// A graph that does not say where it runs is then taken to be all on a GPU.
  bool has_cuda = false;
  /// The offloaded functions, by name.
  std::map<std::string, std::shared_ptr<const TvmRegion>> regions;
};

/// What becomes of each argument. All are positions in the graph's `entries`.
struct TvmArguments {
  struct Linked {
    std::uint32_t entry;
    const void* data;
  };

  std::vector<std::uint32_t> inputs;
  std::vector<std::uint32_t> weights;
  /// Weights whose data is inside the library.
  std::vector<Linked> linked;
};

/// TVM gives each storage id one pool, and copies arguments in and results out. Here a value that a
/// kernel writes stays in its pool, in the arena, unless it is a head: then it is written straight
/// into a fresh output. Arguments are read where the caller has them, and `__nop` nodes become
/// views. Any other head is copied. A plan that needs a GPU is for the first.
///
/// Throws Error if a kernel is missing, if the graph needs another device or a dtype that PyTorch
/// lacks, or if its storage ids would let one value overwrite another that is still needed.
[[nodiscard]] Plan plan_tvm_graph(const TvmGraph& graph, const TvmArguments& arguments,
                                  const TvmKernels& kernels, const std::string& name);

}  // namespace opbridge
