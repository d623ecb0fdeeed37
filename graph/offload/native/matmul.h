// Float32 matrix products with a fused epilogue, on operands of any strides.
#pragma once

#include <cstdint>

#include "graph/offload/native/activation.h"
#include "graph/offload/native/machine.h"

namespace opbridge::cpu {

/// Strides count elements. Any may be zero, and none negative.
struct Matrix {
  const float* data = nullptr;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 1;
  std::int64_t batch_stride = 0;
};

/// c[m, n] = epilogue(a[m, k] * b[k, n]), `batch` times. Any extent may be zero.
struct Matmul {
  std::int64_t batch = 1;
  std::int64_t m = 0;
  std::int64_t n = 0;
  std::int64_t k = 0;
  Matrix a;
  /// Columns lie side by side. Overlaps no operand.
  float* c = nullptr;
  std::int64_t c_row_stride = 0;
  std::int64_t c_batch_stride = 0;
  /// The residual's rows run on from one batch to the next.
  Epilogue epilogue;
};

/// A right operand, copied once into the order in which one CPU level reads it.
class PackedMatrix {
 public:
  PackedMatrix(const Machine& machine, const Matrix& b, std::int64_t k, std::int64_t n);

  [[nodiscard]] std::int64_t rows() const { return k_; }
  [[nodiscard]] const float* end() const { return at(0, padded_n_); }

  /// The panel that starts at `column`, from `row` on.
  [[nodiscard]] const float* at(std::int64_t row, std::int64_t column) const {
    return static_cast<const float*>(memory_.data) + column * k_ + row * stride(column);
  }
  /// Between that panel's rows.
  [[nodiscard]] std::int64_t stride(std::int64_t column) const {
    return column + panel_width_ <= padded_n_ ? panel_width_ : padded_n_ - column;
  }

 private:
  std::int64_t k_;
  std::int64_t padded_n_;
  std::int64_t panel_width_;
  Buffer memory_;
};

/// The result does not depend on the number of threads.
void matmul(const Machine& machine, const Matmul& problem, const Matrix& b);

/// `b` serves every batch, and was packed at the machine's level.
void matmul(const Machine& machine, const Matmul& problem, const PackedMatrix& b);

/// For a compact product that something else has computed.
void apply_epilogue(const Machine& machine, float* c, std::int64_t m, std::int64_t n,
                    const Epilogue& epilogue);

}  // namespace opbridge::cpu
