// A depthwise convolution and the 1x1 convolutions around it, computed a band of rows at a time so
// that what passes between them stays in the cache.
#pragma once

#include <optional>

#include "graph/offload/native/machine.h"
#include "graph/offload/native/matmul.h"

namespace opbridge::cpu {

struct Separable {
  struct Pointwise {
    const PackedMatrix* weights = nullptr;
    std::int64_t output_channels = 0;
    Epilogue epilogue;
  };

  /// Only the last layer may have a residual.
  std::optional<Pointwise> before;
  /// The depthwise layer, except that `input` and `output` are those of the whole.
  Windows windows;
  const float* weights = nullptr;
  std::optional<Pointwise> after;
};

/// Gives exactly what the layers give one after another.
void convolve_separable(const Machine& machine, const Separable& layers);

}  // namespace opbridge::cpu
