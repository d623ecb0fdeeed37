// rms_norm on the CPU. Each row is read from memory once, while the one before it is written, and
// again from the cache.
#include <opbridge/kernel.h>

#include "cpu/loops.h"
#include "norms.h"

namespace opbridge::library {
namespace {

double inverse_rms(double sum_of_squares, int64_t width, double eps) {
  return 1 / __builtin_sqrt(sum_of_squares / static_cast<double>(width) + eps);
}

template <class T, class W>
void forward_row(const T* x, Weight<W> weight, double eps, T* y, int64_t width) {
  double squares[1] = {};
  sum_vectors<T>(width, squares, [&](auto at, auto& sums) {
    const Lanes<T> value = at.load(x);
    sums[0] = simd::fma(value, value, sums[0]);
  });
  const auto scale = static_cast<Wide<T>>(inverse_rms(squares[0], width, eps));
  for_each_vector<T>(0, width, [&](auto at) {
    at.prefetch(x, width);
    at.store(y, at.load(x) * scale * (at.load(weight.data) + weight.offset));
  });
}

/// `sum` is the residual and the total.
template <class T, class W>
void forward(Context context, In<T, 2> x, Extra<T> sum, Weight<W> weight, double eps, T* y) {
  const int64_t width = x.size(1);
  context.parallel_for(x.size(0), rows_per_grain(width), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const T* from = x[row].data();
      if (const Extra<T> here = sum.moved(row * width); here.in != nullptr) {
        for_each_vector<T>(0, width,
                           [&](auto at) { at.store(here.out, at.load(from) + at.load(here.in)); });
        from = here.out;
      }
      forward_row(from, weight, eps, y + row * width, width);
    }
  });
}

/// Adds this row's share to `grad_weight`. `sum` is the gradient of the total and of the residual.
template <class T, class W>
void backward_row(const T* grad_y, const T* x, Extra<T> sum, Weight<W> weight, double eps,
                  T* grad_x, Wide<T>* grad_weight, int64_t width) {
  const auto gain = [weight](auto at) { return at.load(weight.data) + weight.offset; };
  double totals[2] = {};
  sum_vectors<T>(width, totals, [&](auto at, auto& sums) {
    const Lanes<T> value = at.load(x);
    sums[0] = simd::fma(value, value, sums[0]);
    sums[1] = simd::fma(at.load(grad_y) * gain(at), value, sums[1]);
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
    Lanes<T> result = (grad * gain(at) - normal * along_x) * scale;
    if (sum.in != nullptr) result += at.load(sum.in);
    at.store(grad_x, result);
    if (sum.out != nullptr) at.store(sum.out, result);
  });
}

template <class T, class W>
void backward(Context context, const T* grad_y, In<T, 2> x, Extra<T> sum, Weight<W> weight,
              double eps, T* grad_x, Out<W, 1> grad_weight) {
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
        const int64_t start = row * width;
        backward_row(grad_y + start, x[row].data(), sum.moved(start), weight, eps, grad_x + start,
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

template <class T, class W>
struct Cpu {
  static constexpr auto& kForward = forward<T, W>;
  static constexpr auto& kBackward = backward<T, W>;
};

}  // namespace

OPBRIDGE_EXPORT_NORMS(OPBRIDGE_EXPORT, Cpu);

}  // namespace opbridge::library
