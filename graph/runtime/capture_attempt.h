// One try at capturing a run as a CUDA graph, and what is known of its failure.
#pragma once

#include <exception>
#include <memory>
#include <span>

#include "graph/runtime/executor.h"
#include "kernels/loader/cuda_driver.h"

namespace opbridge {

/// A CUDA graph that can be launched.
using GraphInstance = std::unique_ptr<void, void (*)(void*)>;

class CaptureAttempt final : private StepObserver {
 public:
  /// The run must queue its work on `stream`.
  explicit CaptureAttempt(const CudaStream& stream) : stream_(stream) {}

  [[nodiscard]] GraphInstance record(const Executor& executor,
                                     std::span<const void* const> arguments,
                                     std::span<Buffer> outputs);

  /// The step at fault, even one that spoiled the capture without an error of its own, or null.
  [[nodiscard]] const Plan::Step* failed_step() const { return step_; }

  /// Whether another attempt might succeed where this one failed with `error`. Any other exception,
  /// such as an interrupt, must not be lost by trying again.
  [[nodiscard]] bool is_worth_repeating(const std::exception& error) const;

 private:
  void before(const Plan::Step& step) override { step_ = &step; }
  void after(const Plan::Step& step, std::span<const DLTensor> results) override;

  CudaStream stream_;
  const Plan::Step* step_ = nullptr;
  bool is_spoiled_ = false;
};

}  // namespace opbridge
