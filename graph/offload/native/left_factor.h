// Brings rows of a product's left factor into words.
#pragma once

#include <cstdint>

#include "graph/offload/native/packed_matrix.h"

namespace opbridge::cpu {

/// Rows of words.
struct WordRows {
  const float* words = nullptr;
  std::int64_t stride = 0;
  /// One for each row, if they are bytes.
  const Quantization* quantizations = nullptr;
};

/// Whether a product can read rows of `depth` values where they lie.
[[nodiscard]] bool lies_in_words(const Matrix& a, std::int64_t depth, Precision precision);

/// How much scratch memory the functions below fill, in floats.
[[nodiscard]] std::int64_t copy_floats_for(std::int64_t rows, std::int64_t depth,
                                           Precision precision);

/// The first `rows` rows of `a`, copied to `scratch`. Each is padded with zeros to whole words, and
/// a row of floats to a whole word of bytes.
WordRows copy_as_words(const Machine& machine, const Matrix& a, std::int64_t rows,
                       std::int64_t depth, Precision precision, float* scratch);

/// What that gave, if `scratch` still holds it.
[[nodiscard]] WordRows copied_words(std::int64_t rows, std::int64_t depth, Precision precision,
                                    const float* scratch);

/// The same, unless they can be read where they lie. Their columns must be side by side.
[[nodiscard]] WordRows as_words(const Machine& machine, const Matrix& a, std::int64_t rows,
                                std::int64_t depth, Precision precision, float* scratch);

}  // namespace opbridge::cpu
