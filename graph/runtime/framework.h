// What a compiled graph needs from the framework, beyond a Host: its ops.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "graph/ir/call.h"
#include "graph/runtime/plan.h"
#include "kernels/loader/module.h"

namespace opbridge {

/// Every method may be called from any thread.
class Framework {
 public:
  /// A user's module, with its signatures by op name if it has no manifest.
  struct OpSource {
    std::shared_ptr<const Module> module;
    std::optional<std::map<std::string, std::string>> signatures;

    bool operator==(const OpSource&) const = default;
  };

  struct OpFacts {
    /// How many results its schema has.
    std::size_t result_count = 0;
    /// As in Call.
    bool fills_results = false;
  };

  virtual ~Framework() = default;

  [[nodiscard]] virtual const Host& host() const = 0;

  /// Sets up its CUDA side. False if it sees no GPU.
  [[nodiscard]] virtual bool start_gpus() const = 0;

  /// Both throw Error if there is no such op. A step changes the operands that the call writes. It
  /// returns a result for each of the call's picks, unless it fills them.
  [[nodiscard]] virtual OpFacts facts_of(const std::string& op) const = 0;
  [[nodiscard]] virtual std::shared_ptr<const BackendStep> step_for(
      const Call& call, const Extents& extents) const = 0;

  /// Empty unless opbridge registered the op.
  [[nodiscard]] virtual std::optional<OpSource> source_of(const std::string& op) const = 0;
  virtual void register_ops(const OpSource& source, const std::string& space) const = 0;

  /// The folder that holds the headers of the author's kit.
  [[nodiscard]] virtual std::filesystem::path kit_include() const = 0;

  virtual void warn(const std::string& message) const = 0;
};

}  // namespace opbridge
