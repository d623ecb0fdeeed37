// A kind of device, as the compiler sees it: how to form its kernels, and how to build them.
#pragma once

#include <cstddef>
#include <memory>
#include <string_view>
#include <vector>

#include "graph/bundle/bundle.h"
#include "graph/ir/graph.h"
#include "graph/passes/fusion_policy.h"
#include "graph/runtime/plan.h"

namespace opbridge {

/// The code behind the fused nodes of one graph. A node is given by its position there.
class KernelSet {
 public:
  virtual ~KernelSet() = default;

  /// Sets the call of a step whose results are set. The step needs this set to stay alive.
  virtual void bind(Plan::Step& step, std::size_t node, std::vector<Plan::ValueId> operands,
                    const Extents& extents) const = 0;
  [[nodiscard]] virtual std::size_t launches(std::size_t node, const Extents& extents) const = 0;

  /// Borrows from `*this`.
  virtual void write(BundleWriter& writer) const = 0;
};

class Target {
 public:
  virtual ~Target() = default;

  [[nodiscard]] virtual FusionPolicy policy() const = 0;

  /// Takes the code from `bundle`, if that is given and has just what would be built here.
  /// Otherwise it goes through the compile cache. Null if there are kernels to build and no
  /// compiler.
  [[nodiscard]] virtual std::shared_ptr<const KernelSet> build(const Graph& graph,
                                                               const Bundle* bundle) const = 0;

  /// For people: the name of that compiler, and how to get it.
  [[nodiscard]] virtual std::string_view compiler() const = 0;
  [[nodiscard]] virtual std::string_view how_to_install() const = 0;
};

}  // namespace opbridge
