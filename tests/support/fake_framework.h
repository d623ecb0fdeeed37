// A framework for tests without PyTorch: a host, and no ops.
#pragma once

#include "graph/runtime/framework.h"
#include "kernels/base/error.h"

namespace opbridge::testing {

class FakeFramework final : public Framework {
 public:
  explicit FakeFramework(const Host& host) : host_(host) {}

  [[nodiscard]] const Host& host() const override { return host_; }
  [[nodiscard]] bool start_gpus() const override { return false; }

  [[nodiscard]] OpFacts facts_of(const std::string& op) const override {
    refuse("there is no op ", op, ".");
  }

  [[nodiscard]] std::shared_ptr<const BackendStep> step_for(
      const Call& call, const Extents& /*extents*/) const override {
    refuse("there is no op ", call.op, ".");
  }

  [[nodiscard]] std::optional<OpSource> source_of(const std::string& /*op*/) const override {
    return std::nullopt;
  }

  void register_ops(const OpSource& /*source*/, const std::string& space) const override {
    refuse("the ops of ", space, " cannot be registered.");
  }

  [[nodiscard]] std::filesystem::path kit_include() const override { return {}; }
  void warn(const std::string& message) const override { refuse(message); }

 private:
  const Host& host_;
};

}  // namespace opbridge::testing
