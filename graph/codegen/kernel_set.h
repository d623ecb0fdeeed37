// The code behind a graph's fused nodes: generated, then built or taken from a bundle.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <vector>

#include "graph/bundle/bundle.h"
#include "graph/codegen/cuda/cuda_kernel_set.h"
#include "graph/ir/graph.h"
#include "kernels/loader/call.h"

namespace opbridge {

class KernelSet {
 public:
  /// It takes the node's operands, its results, and then `sizes`.
  struct Entry {
    Kernel kernel;
    Sizes sizes;
  };

  /// Through the compile cache. Empty if there are kernels to build and no compiler.
  static std::optional<KernelSet> build(const Graph& graph,
                                        const std::filesystem::path& kit_include);

  /// Empty unless the bundle has code for every kernel, made from the text, headers and flags that
  /// `build` would use, and this processor can run it. Other code is never loaded.
  static std::optional<KernelSet> read(const Graph& graph, const Bundle& bundle,
                                       const std::filesystem::path& kit_include);

  /// As CudaKernelSet::build, for the graph's GPU.
  static std::optional<KernelSet> for_gpu(const Graph& graph, const Bundle* bundle);

  /// Borrows from `*this`.
  void write(BundleWriter& writer) const;

  /// By the position of a fused node. Valid while `owner` lives.
  [[nodiscard]] const Entry& operator[](std::size_t node) const { return entries_[node]; }
  [[nodiscard]] std::shared_ptr<const void> owner() const { return library_; }
  /// Set, in place of those two, for a graph on a GPU.
  [[nodiscard]] const std::optional<CudaKernelSet>& cuda() const { return cuda_; }

 private:
  class Sources;

  /// False if a kernel is missing.
  bool attach(const Sources& sources, std::unique_ptr<const LibraryImage> image);

  int cpu_level_ = 0;
  std::shared_ptr<const SharedLibrary> library_;
  std::vector<Entry> entries_;
  std::optional<CudaKernelSet> cuda_;
};

}  // namespace opbridge
