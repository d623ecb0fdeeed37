// Quantised rows are followed in the scratch memory by their quantisations, and a row of floats.
#include "graph/offload/native/left_factor.h"

namespace opbridge::cpu {
namespace {

/// An odd number of cache lines, so that a tile's rows do not compete for one set of the cache.
std::int64_t copy_stride(std::int64_t depth, Precision precision) {
  return (divide_up(words_for(depth, precision), kLineFloats) | 1) * kLineFloats;
}

std::int64_t quantization_floats(std::int64_t rows) {
  return round_up(rows * static_cast<std::int64_t>(sizeof(Quantization) / 4), kLineFloats);
}

void quantize_rows(const Machine& machine, const Matrix& a, std::int64_t rows, std::int64_t depth,
                   float* scratch) {
  const std::int64_t stride = copy_stride(depth, Precision::kInt8);
  auto* const quantizations = reinterpret_cast<Quantization*>(scratch + rows * stride);
  float* const spare = scratch + rows * stride + quantization_floats(rows);
  for (std::int64_t row = 0; row < rows; ++row) {
    const Matrix one{a.at(0, row, 0), 0, a.column_stride};
    const float* const floats =
        one.data.is_float() && a.column_stride == 1
            ? one.data.as()
            : copy_as_words(machine, one, 1, depth, Precision::kFloat32, spare).words;
    quantizations[row] = machine.routines().quantize(floats, depth, scratch + row * stride);
  }
}

}  // namespace

bool lies_in_words(const Matrix& a, std::int64_t depth, Precision precision) {
  if (a.data.type != precision) return false;
  return precision == Precision::kFloat32 ||
         (a.column_stride == 1 && (depth | a.row_stride | a.batch_stride) % 2 == 0 &&
          reinterpret_cast<std::uintptr_t>(a.data.address) % sizeof(float) == 0);
}

std::int64_t copy_floats_for(std::int64_t rows, std::int64_t depth, Precision precision) {
  const std::int64_t words = rows * copy_stride(depth, precision);
  if (precision != Precision::kInt8) return words;
  return words + quantization_floats(rows) + copy_stride(depth, Precision::kFloat32);
}

WordRows copy_as_words(const Machine& machine, const Matrix& a, std::int64_t rows,
                       std::int64_t depth, Precision precision, float* scratch) {
  if (precision == Precision::kInt8) {
    quantize_rows(machine, a, rows, depth, scratch);
  } else {
    const std::int64_t stride = copy_stride(depth, precision) * per_word(precision);
    machine.routines().copy_rows({a.data,
                                  a.row_stride,
                                  a.column_stride,
                                  {scratch, precision},
                                  stride,
                                  rows,
                                  depth,
                                  round_up(depth, 4) - depth});
  }
  return copied_words(rows, depth, precision, scratch);
}

WordRows copied_words(std::int64_t rows, std::int64_t depth, Precision precision,
                      const float* scratch) {
  const std::int64_t stride = copy_stride(depth, precision);
  if (precision != Precision::kInt8) return {scratch, stride};
  return {scratch, stride, reinterpret_cast<const Quantization*>(scratch + rows * stride)};
}

WordRows as_words(const Machine& machine, const Matrix& a, std::int64_t rows, std::int64_t depth,
                  Precision precision, float* scratch) {
  if (lies_in_words(a, depth, precision)) return {a.data.as(), a.row_stride / per_word(precision)};
  return copy_as_words(machine, a, rows, depth, precision, scratch);
}

}  // namespace opbridge::cpu
