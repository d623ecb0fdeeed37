// What a matmul or a convolution may apply to its result before the result leaves the cache.
#pragma once

#include <cstdint>

#include "graph/offload/native/precision.h"

namespace opbridge::cpu {

/// Each is PyTorch's function of that name, and keeps NaN.
struct Activation {
  enum class Kind : std::uint8_t {
    kNone,
    kClamp,
    kSigmoid,
    kTanh,
    kSilu,
    kHardswish,
    kHardsigmoid,
    kGelu,
    kGeluTanh,
  };

  Kind kind = Kind::kNone;
  /// For kClamp. The defaults make it ReLU.
  float low = 0;
  float high = __builtin_inff();
};

/// result = activation(product * scale + bias + residual)
struct Epilogue {
  /// One for each column, side by side. May be null.
  const float* bias = nullptr;
  /// Columns side by side, and rows `residual_stride` elements apart. May be null.
  ConstPointer residual;
  std::int64_t residual_stride = 0;
  Activation activation;
  /// As the bias. Only a product of narrow factors may have it, or a residual that is not float32.
  const float* scale = nullptr;
};

}  // namespace opbridge::cpu
