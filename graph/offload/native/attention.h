// Scaled dot-product attention, whose scores never leave the cache.
#pragma once

#include <cstdint>

#include "graph/offload/native/packed_matrix.h"

namespace opbridge::cpu {

/// [batch][head][row][column], with the columns side by side. Strides count elements.
template <class Start>
struct Heads {
  Start data;
  std::int64_t batch_stride = 0;
  std::int64_t head_stride = 0;
  std::int64_t row_stride = 0;

  [[nodiscard]] Start at(std::int64_t batch, std::int64_t head, std::int64_t row) const {
    if (!data) return data;
    return data + (batch * batch_stride + head * head_stride + row * row_stride);
  }
  [[nodiscard]] Matrix from(std::int64_t batch, std::int64_t head, std::int64_t row) const {
    return {at(batch, head, row), row_stride};
  }
};

/// output = softmax(scale * query * key^T + mask) * value. A query that sees no key gets zeros.
struct Attention {
  std::int64_t batch = 1;
  std::int64_t heads = 1;
  /// How many neighbouring heads share their keys and values.
  std::int64_t group = 1;
  std::int64_t queries = 0;
  std::int64_t keys = 0;
  /// The columns of the queries, keys, values and output.
  std::int64_t width = 0;
  float scale = 1;
  /// Query i sees the keys up to i.
  bool is_causal = false;

  Heads<ConstPointer> query;
  Heads<ConstPointer> key;
  Heads<ConstPointer> value;
  /// A column for each key. May be null.
  Heads<ConstPointer> mask;
  Heads<Pointer> output;
  /// One column, for the backward pass. May be null.
  Heads<Pointer> log_sum_exp;
  /// Of the factors of its products, as in Matmul. The softmax is float32, as is `log_sum_exp`.
  Precision precision = Precision::kFloat32;
};

void attend(const Machine& machine, const Attention& problem);

}  // namespace opbridge::cpu
