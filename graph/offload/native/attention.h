// Float32 scaled dot-product attention, whose scores never leave the cache.
#pragma once

#include <cstdint>

#include "graph/offload/native/machine.h"

namespace opbridge::cpu {

/// [batch][head][row][column], with the columns side by side. Strides count elements.
template <class Element>
struct Heads {
  Element* data = nullptr;
  std::int64_t batch_stride = 0;
  std::int64_t head_stride = 0;
  std::int64_t row_stride = 0;

  [[nodiscard]] Element* at(std::int64_t batch, std::int64_t head, std::int64_t row) const {
    return data + batch * batch_stride + head * head_stride + row * row_stride;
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

  Heads<const float> query;
  Heads<const float> key;
  Heads<const float> value;
  /// A column for each key. May be null.
  Heads<const float> mask;
  Heads<float> output;
  /// One column, for the backward pass. May be null.
  Heads<float> log_sum_exp;
};

void attend(const Machine& machine, const Attention& problem);

}  // namespace opbridge::cpu
