#include "graph/offload/native/packed_matrix.h"

#include <algorithm>
#include <numeric>

namespace opbridge::cpu {
namespace {

float sum_of_bytes(const std::int8_t* bytes, std::int64_t count, std::int64_t stride) {
  std::int64_t sum = 0;
  if (stride == 1) return static_cast<float>(std::accumulate(bytes, bytes + count, sum));
  for (std::int64_t i = 0; i < count; ++i) sum += bytes[i * stride];
  return static_cast<float>(sum);
}

}  // namespace

PackedMatrix::PackedMatrix(const Machine& machine, const Matrix& b, std::int64_t k, std::int64_t n,
                           Precision precision)
    : precision_(precision),
      rows_(words_for(k, precision)),
      padded_n_(round_up(n, machine.routines().lanes)),
      panel_width_(machine.routines().panel_width),
      memory_(machine.host().allocate(rows_ * padded_n_ * sizeof(float), kCpu)),
      column_sums_(precision == Precision::kInt8 ? n : 0) {
  const int workers = machine.workers_for(16.0 * static_cast<double>(k * n));
  machine.run(divide_up(n, panel_width_), workers, 0, [&](std::int64_t panel, Worker&) {
    const std::int64_t first = panel * panel_width_;
    const std::int64_t width = std::min(panel_width_, n - first);
    machine.products(precision).pack_panel(
        {b.at(0, 0, first), k, b.row_stride, width, b.column_stride},
        static_cast<float*>(memory_.data) + first * rows_);
    for (std::int64_t i = first; precision == Precision::kInt8 && i < first + width; ++i) {
      column_sums_[i] = sum_of_bytes(b.at(0, 0, i).as<std::int8_t>(), k, b.row_stride);
    }
  });
}

}  // namespace opbridge::cpu
