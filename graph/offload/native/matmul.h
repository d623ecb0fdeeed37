// Matrix products with a fused epilogue, on operands of any strides.
#pragma once

#include <cstdint>

#include "graph/offload/native/activation.h"
#include "graph/offload/native/packed_matrix.h"

namespace opbridge::cpu {

/// Up to this many rows, an int8 product only waits for its weights, so `a` stays float32.
inline constexpr std::int64_t kMostFloatRows = 2;

/// c[m, n] = epilogue(a[m, k] * b[k, n]), `batch` times. Any extent may be zero.
struct Matmul {
  std::int64_t batch = 1;
  std::int64_t m = 0;
  std::int64_t n = 0;
  std::int64_t k = 0;
  Matrix a;
  /// Columns lie side by side. Overlaps no operand.
  Pointer c;
  std::int64_t c_row_stride = 0;
  std::int64_t c_batch_stride = 0;
  /// The residual's rows run on from one batch to the next.
  Epilogue epilogue;
  /// With kFloat32, all operands are float32. With kBFloat16, both factors are rounded to that.
  /// With kInt8, b is packed from int8 values, and each row of `a` is quantised if it can be.
  Precision precision = Precision::kFloat32;
};

/// The result does not depend on the number of threads.
void matmul(const Machine& machine, const Matmul& problem, const Matrix& b);

/// `b` serves every batch, and was packed at the machine's level and the problem's precision.
void matmul(const Machine& machine, const Matmul& problem, const PackedMatrix& b);

/// For a compact product that something else has computed. `c` is compact too, and may be `sums`.
void apply_epilogue(const Machine& machine, ConstPointer sums, Pointer c, std::int64_t m,
                    std::int64_t n, const Epilogue& epilogue);

}  // namespace opbridge::cpu
