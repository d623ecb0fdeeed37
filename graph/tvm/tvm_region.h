// A function that TVM offloaded to BNNS or oneDNN, as one step of its graph.
#pragma once

#include <memory>
#include <span>
#include <string>

#include "graph/bundle/params.h"
#include "graph/runtime/executor.h"
#include "graph/runtime/framework.h"

namespace opbridge {

/// The region goes through the passes of a compiled graph, and so reaches the same backends. No
/// code is generated for it.
class TvmRegion final : public BackendStep {
 public:
  /// `name` starts each error message. Throws Error if the region holds what opbridge cannot run.
  TvmRegion(const Source& json, std::span<const StoredTensor> constants, const std::string& name,
            const Framework& framework);

  /// Throws Error unless these compact values, the inputs and then the outputs, are the region's.
  void check_call(std::span<const Plan::Value> values, std::size_t input_count) const;

  void run(std::span<const DLTensor* const> operands, std::span<const DLTensor* const> results,
           std::span<Buffer> returned) const override;

  /// The names of its own steps.
  [[nodiscard]] std::string explain() const;

 private:
  std::unique_ptr<const Executor> executor_;
};

}  // namespace opbridge
