// cross_entropy on the CPU. Each pass reads the logits from memory once, and the softmax is never
// stored.
#include <opbridge/kernel.h>

#include "cpu/loops.h"
#include "signatures.h"

namespace opbridge::library {
namespace {

constexpr float kLowest = -__builtin_inff();

/// Returns how many targets are not ignored.
int64_t check_targets(In<int64_t, 1> target, int64_t classes, int64_t ignore_index) {
  int64_t count = 0;
  for (int64_t row = 0; row < target.size(0); ++row) {
    if (target[row] == ignore_index) continue;
    if (target[row] < 0 || target[row] >= classes) {
      fail(
          "'target' holds %lld at position %lld, which is out of range for %lld classes and is "
          "not ignore_index (%lld)",
          0LL + target[row], 0LL + row, 0LL + classes, 0LL + ignore_index);
    }
    ++count;
  }
  return count;
}

/// NaN if any logit is.
template <class T>
Wide<T> highest(const T* logits, int64_t count, Wide<T> so_far) {
  Lanes<T> even = simd::splat(so_far);
  Lanes<T> odd = even;
  fold_vectors<T>(0, count, even, odd, [&](auto at, Lanes<T>& high) {
    high = simd::maximum(at.load(logits, kLowest), high);
  });
  return simd::reduce_max(simd::maximum(even, odd));
}

struct Softmax {
  double max;
  /// Of exp(logit - max).
  double sum;
};

/// Works in blocks that stay in the first-level cache.
template <class T>
Softmax softmax_of(const T* logits, int64_t classes) {
  Wide<T> max = kLowest;
  double sum[1] = {};
  for (int64_t begin = 0; begin < classes; begin += kSumBlock<T>) {
    const T* block = logits + begin;
    const int64_t count = smaller(kSumBlock<T>, classes - begin);
    const Wide<T> new_max = highest(block, count, max);
    if (new_max == kLowest) continue;
    if (begin > 0 && new_max != max) sum[0] *= __builtin_exp(static_cast<double>(max) - new_max);
    max = new_max;
    sum_vectors<T>(count, sum, [&](auto at, auto& sums) {
      at.prefetch(block, count);
      sums[0] += simd::exp(at.load(block, kLowest) - max);
    });
  }
  return {max, sum[0]};
}

template <class T>
void cross_entropy(Context context, In<T, 2> logits, In<int64_t, 1> target, int64_t ignore_index,
                   Out<T, 0> loss, Out<double, 2> softmax, Out<int64_t, 0> count) {
  const int64_t rows = logits.size(0);
  const int64_t classes = logits.size(1);
  count() = check_targets(target, classes, ignore_index);
  auto* losses = context.workspace<double>(rows);
  context.parallel_for(rows, rows_per_grain(classes), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      if (target[row] == ignore_index) {
        softmax(row, 0) = highest(logits[row].data(), classes, kLowest);
        softmax(row, 1) = __builtin_isfinite(softmax(row, 0)) ? 0 : __builtin_nan("");
        losses[row] = 0;
        continue;
      }
      const auto [max, sum] = softmax_of(logits[row].data(), classes);
      softmax(row, 0) = max;
      softmax(row, 1) = 1 / sum;
      losses[row] = __builtin_log(sum) + (max - logits(row, target[row]));
    }
  });
  double total = 0;
  for (int64_t row = 0; row < rows; ++row) total += losses[row];
  loss() = static_cast<Wide<T>>(total / static_cast<double>(count()));
}

template <class T>
void backward_row(const T* logits, int64_t classes, int64_t target, In<double, 1> softmax,
                  double weight, T* grad) {
  const auto max = static_cast<Wide<T>>(softmax[0]);
  const auto scale = static_cast<Wide<T>>(softmax[1] * weight);
  for_each_vector<T>(0, classes, [&](auto at) {
    at.prefetch(logits);
    at.store(grad, simd::exp(at.load(logits) - max) * scale);
  });
  const double probability = __builtin_exp(logits[target] - softmax[0]) * softmax[1];
  grad[target] = static_cast<Wide<T>>(probability * weight - weight);
}

template <class T>
void cross_entropy_backward(Context context, In<T, 0> grad_loss, In<T, 2> logits,
                            In<int64_t, 1> target, int64_t ignore_index, In<double, 2> softmax,
                            In<int64_t, 0> count, Out<T, 2> grad_logits) {
  const int64_t classes = logits.size(1);
  check_targets(target, classes, ignore_index);
  const double weight = grad_loss() / static_cast<double>(count());
  context.parallel_for(logits.size(0), rows_per_grain(classes), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      T* grad = grad_logits[row].data();
      if (target[row] == ignore_index) {
        const Lanes<T> fill = simd::splat(static_cast<Wide<T>>(softmax(row, 1)));
        for_each_vector<T>(0, classes, [&](auto at) { at.store(grad, fill); });
      } else {
        backward_row(logits[row].data(), classes, target[row], softmax[row], weight, grad);
      }
    }
  });
}

}  // namespace

OPBRIDGE_EXPORT(cross_entropy, kCrossEntropy, OPBRIDGE_FLOATING_TYPES);
OPBRIDGE_EXPORT(cross_entropy_backward, kCrossEntropyBackward, OPBRIDGE_FLOATING_TYPES);

}  // namespace opbridge::library
