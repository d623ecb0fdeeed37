// Matrices of any strides, and the packed form of a product's right factor.
#pragma once

#include <cstdint>
#include <vector>

#include "graph/offload/native/machine.h"

namespace opbridge::cpu {

/// Strides count elements. Any may be zero, and none negative.
struct Matrix {
  ConstPointer data;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 1;
  std::int64_t batch_stride = 0;

  [[nodiscard]] ConstPointer at(std::int64_t batch, std::int64_t row, std::int64_t column) const {
    return data + (batch * batch_stride + row * row_stride + column * column_stride);
  }
};

/// A right factor, copied once into the order in which one CPU level reads it. Its rows are words.
class PackedMatrix {
 public:
  PackedMatrix(const Machine& machine, const Matrix& b, std::int64_t k, std::int64_t n,
               Precision precision = Precision::kFloat32);

  [[nodiscard]] Precision precision() const { return precision_; }
  [[nodiscard]] std::int64_t rows() const { return rows_; }
  [[nodiscard]] const float* end() const { return at(0, padded_n_); }

  /// The panel that starts at `column`, from `row` on.
  [[nodiscard]] const float* at(std::int64_t row, std::int64_t column) const {
    return static_cast<const float*>(memory_.data) + column * rows_ + row * stride(column);
  }
  /// Between that panel's rows.
  [[nodiscard]] std::int64_t stride(std::int64_t column) const {
    return column + panel_width_ <= padded_n_ ? panel_width_ : padded_n_ - column;
  }

  /// For int8 only.
  [[nodiscard]] const float* column_sums() const { return column_sums_.data(); }

 private:
  Precision precision_;
  std::int64_t rows_;
  std::int64_t padded_n_;
  std::int64_t panel_width_;
  Buffer memory_;
  std::vector<float> column_sums_;
};

}  // namespace opbridge::cpu
