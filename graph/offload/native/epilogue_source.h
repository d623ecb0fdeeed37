// Where a float32 composite's bias and residual come from in each run.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "graph/offload/composite.h"
#include "kernels/base/cpu.h"

namespace opbridge {

[[nodiscard]] inline float* floats_in(const DLTensor* tensor) {
  return static_cast<float*>(tensor->data);
}

class EpilogueSource {
 public:
  /// Whether a bias that is not constant lies as the kernels read it.
  [[nodiscard]] static bool can_read(const Composite& composite) {
    const Value* bias = composite.find(Role::kBias);
    return bias == nullptr || bias->constant || bias->strides[0] == 1 || bias->shape[0] == 1;
  }

  explicit EpilogueSource(const Composite& composite)
      : live_bias_(composite.position(Role::kBias)),
        residual_(composite.position(Role::kResidual)),
        activation_(composite.activation) {
    const Value* bias = composite.find(Role::kBias);
    if (bias != nullptr && bias->constant) bias_ = floats_of(*bias);
  }

  /// The residual must be a matrix of contiguous rows, or compact and channels-last.
  [[nodiscard]] cpu::Epilogue operator()(std::span<const DLTensor* const> operands) const {
    cpu::Epilogue epilogue{.bias = bias_.empty() ? nullptr : bias_.data(),
                           .activation = activation_};
    if (live_bias_) epilogue.bias = floats_in(operands[*live_bias_]);
    if (residual_) {
      const DLTensor* residual = operands[*residual_];
      epilogue.residual = floats_in(residual);
      epilogue.residual_stride = residual->ndim == 2 ? residual->strides[0] : residual->shape[1];
    }
    return epilogue;
  }

 private:
  std::vector<float> bias_;
  std::optional<std::size_t> live_bias_;
  std::optional<std::size_t> residual_;
  cpu::Activation activation_;
};

/// Without fused multiply-adds, the libraries are faster.
[[nodiscard]] inline bool can_run_natively(const Composite& composite) {
  return composite.is_cpu_float32() && cpu_level() >= 3 && EpilogueSource::can_read(composite);
}

/// Whether a value is absent, or has its last axis contiguous.
[[nodiscard]] inline bool has_contiguous_rows(const Value* value) {
  return value == nullptr || value->strides.back() == 1 || value->shape.back() == 1;
}

}  // namespace opbridge
