// rms_norm on the CPU. Each row is read from memory once, while the one before it is written, and
// again from the cache.
#include <opbridge/kernel.h>

#include "cpu/loops.h"
#include "signatures.h"

namespace opbridge::library {
namespace {

double inverse_rms(double sum_of_squares, int64_t width, double eps) {
  return 1 / __builtin_sqrt(sum_of_squares / static_cast<double>(width) + eps);
}

template <class T>
void forward_row(const T* x, const T* weight, double eps, T* y, int64_t width) {
  double squares[1] = {};
  sum_vectors<T>(width, squares, [&](auto at, auto& sums) {
    const Lanes<T> value = at.load(x);
    sums[0] = simd::fma(value, value, sums[0]);
  });
  const auto scale = static_cast<Wide<T>>(inverse_rms(squares[0], width, eps));
  for_each_vector<T>(0, width, [&](auto at) {
    at.prefetch(x, width);
    at.store(y, at.load(x) * scale * at.load(weight));
  });
}

template <class T>
void rms_norm(Context context, In<T, 2> x, In<T, 1> weight, double eps, Out<T, 2> y) {
  const int64_t width = x.size(1);
  context.parallel_for(x.size(0), rows_per_grain(width), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      forward_row(x[row].data(), weight.data(), eps, y[row].data(), width);
    }
  });
}

/// Adds this row's share to `grad_weight`.
template <class T>
void backward_row(const T* grad_y, const T* x, const T* weight, double eps, T* grad_x,
                  Wide<T>* grad_weight, int64_t width) {
  double totals[2] = {};
  sum_vectors<T>(width, totals, [&](auto at, auto& sums) {
    const Lanes<T> value = at.load(x);
    sums[0] = simd::fma(value, value, sums[0]);
    sums[1] = simd::fma(at.load(grad_y) * at.load(weight), value, sums[1]);
  });
  const double inverse = inverse_rms(totals[0], width, eps);
  const auto scale = static_cast<Wide<T>>(inverse);
  const auto along_x = static_cast<Wide<T>>(totals[1] * inverse / static_cast<double>(width));
  for_each_vector<T>(0, width, [&](auto at) {
    at.prefetch(x, width);
    at.prefetch(grad_y, width);
    const Lanes<T> normal = at.load(x) * scale;
    const Lanes<T> grad = at.load(grad_y);
    at.store(grad_weight, simd::fma(grad, normal, at.load(grad_weight)));
    at.store(grad_x, (grad * at.load(weight) - normal * along_x) * scale);
  });
}

template <class T>
void rms_norm_backward(Context context, In<T, 2> grad_y, In<T, 2> x, In<T, 1> weight, double eps,
                       Out<T, 2> grad_x, Out<T, 1> grad_weight) {
  // The weight's gradient is summed in Wide<T> over this many rows, and beyond that in double.
  constexpr int64_t kBatch = 64;
  const int64_t rows = x.size(0);
  const int64_t width = x.size(1);
  // Each part has its own sums, so the result does not depend on which thread runs it.
  const int64_t parts = smaller(context.thread_count(), divide_up(rows, rows_per_grain(width)));
  const int64_t pitch = divide_up(width, 64) * 64;
  auto* all_recent = context.workspace<Wide<T>>(parts * pitch);
  auto* all_totals = context.workspace<double>(parts * pitch);

  const auto run_part = [&](int64_t part) {
    Wide<T>* recent = all_recent + part * pitch;
    double* totals = all_totals + part * pitch;
    const int64_t end = rows * (part + 1) / parts;
    for (int64_t i = 0; i < width; ++i) totals[i] = 0;
    for (int64_t row = rows * part / parts; row < end;) {
      for (int64_t i = 0; i < width; ++i) recent[i] = 0;
      for (const int64_t stop = smaller(row + kBatch, end); row < stop; ++row) {
        backward_row(grad_y[row].data(), x[row].data(), weight.data(), eps, grad_x[row].data(),
                     recent, width);
      }
      for (int64_t i = 0; i < width; ++i) totals[i] += recent[i];
    }
  };
  context.parallel_for(parts, 1, [&](int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part) run_part(part);
  });
  context.parallel_for(width, rows_per_grain(parts), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      double total = 0;
      for (int64_t part = 0; part < parts; ++part) total += all_totals[part * pitch + i];
      grad_weight[i] = static_cast<Wide<T>>(total);
    }
  });
}

}  // namespace

OPBRIDGE_EXPORT(rms_norm, kRmsNorm, OPBRIDGE_FLOATING_TYPES);
OPBRIDGE_EXPORT(rms_norm_backward, kRmsNormBackward, OPBRIDGE_FLOATING_TYPES);

}  // namespace opbridge::library
