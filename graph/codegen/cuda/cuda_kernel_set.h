// The code behind the fused nodes of a graph on a GPU: generated, then built or taken from a
// bundle.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "graph/bundle/bundle.h"
#include "graph/codegen/cuda/cuda_kernel.h"
#include "graph/runtime/plan.h"

namespace opbridge {

class CudaKernelSet {
 public:
  /// For a GPU such as 90. Code in `bundle`, if given, serves if it was built for the same. Empty
  /// if there are kernels to build and no NVRTC.
  static std::optional<CudaKernelSet> build(const Graph& graph, int capability,
                                            const Bundle* bundle);

  /// Borrows from `*this`.
  void write(BundleWriter& writer) const;

  /// For the position of a fused node. The step writes its results in place, and borrows nothing.
  [[nodiscard]] std::shared_ptr<const BackendStep> step(std::size_t node,
                                                        const Extents& extents) const;

  /// As JSON, each fused node's source, arguments and launches, so that tests can run them on a
  /// CPU.
  [[nodiscard]] static std::string list(const Graph& graph, const Extents& extents);

 private:
  void read(const Bundle& bundle);

  int capability_ = 0;
  /// By node.
  std::vector<CudaKernel> kernels_;
  /// By symbol.
  std::map<std::string, std::string> images_;
};

}  // namespace opbridge
