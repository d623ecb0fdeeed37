// Which composites the native kernels can take, and where their epilogues come from in each run.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "graph/offload/composite.h"
#include "graph/offload/native/machine.h"

namespace opbridge {

/// Of float32, bfloat16 or int8.
[[nodiscard]] cpu::Precision precision_of(DType dtype);
[[nodiscard]] cpu::Pointer values_in(const DLTensor* tensor);

class EpilogueSource {
 public:
  /// Whether a bias that is not constant lies as the kernels read it.
  [[nodiscard]] static bool can_read(const Composite& composite);

  explicit EpilogueSource(const Composite& composite);

  /// The residual must be a matrix of contiguous rows, or compact and channels-last. A bias that is
  /// bfloat16 is widened into `spare`.
  [[nodiscard]] cpu::Epilogue operator()(std::span<const DLTensor* const> operands,
                                         std::vector<float>& spare) const;

 private:
  std::vector<float> scale_;
  std::vector<float> bias_;
  std::optional<std::size_t> live_bias_;
  std::optional<std::size_t> residual_;
  cpu::Activation activation_;
};

/// Whether it is a narrow product on the CPU, all of whose operands have dtypes that kernels read.
[[nodiscard]] bool is_cpu_narrow(const Composite& composite);

/// Whether oneDNN can take it in bfloat16. That reads the channels of a sum in pairs, and with an
/// odd number of them, a neighbour's NaN reaches the result.
[[nodiscard]] bool suits_onednn_bfloat16(const Composite& composite);

/// Also says no where the libraries are faster.
[[nodiscard]] bool can_run_natively(const Composite& composite);

/// Whether a value is absent, or has its last axis contiguous.
[[nodiscard]] inline bool has_contiguous_rows(const Value* value) {
  return value == nullptr || value->strides.back() == 1 || value->shape.back() == 1;
}

}  // namespace opbridge
