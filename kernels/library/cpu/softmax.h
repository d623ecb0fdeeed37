// The softmax of one row, for the losses. `logit` maps the row's stored values to logits.
#pragma once

#include <opbridge/kernel.h>

#include "cpu/loops.h"
#include "head.h"

namespace opbridge::library::inline OPBRIDGE_TARGET {

inline constexpr float kLowest = -__builtin_inff();

struct AsStored {
  auto operator()(auto stored) const { return stored; }
};

/// Returns how many targets are not ignored.
inline int64_t check_targets(In<int64_t, 1> target, int64_t classes, int64_t ignore_index) {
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
template <class T, class Logit>
Wide<T> highest(const T* row, int64_t count, Logit logit, Wide<T> so_far = kLowest) {
  Lanes<T> even = simd::splat(so_far);
  Lanes<T> odd = even;
  fold_vectors<T>(0, count, even, odd, [&](auto at, Lanes<T>& high) {
    high = simd::maximum(at.keep(logit(at.load(row)), kLowest), high);
  });
  return simd::reduce_max(simd::maximum(even, odd));
}

/// A logit's gap is `logit - max`.
struct Softmax {
  double max;
  /// Of exp(gap).
  double sum;
  /// Of exp(gap) * gap, if it was asked for.
  double moment;
};

/// Works in blocks that stay in the first-level cache.
template <bool WithMoment, class T, class Logit>
Softmax softmax_of(const T* row, int64_t classes, Logit logit) {
  Wide<T> max = kLowest;
  double totals[2] = {};
  for (int64_t begin = 0; begin < classes; begin += kSumBlock<T>) {
    const T* block = row + begin;
    const int64_t count = smaller(kSumBlock<T>, classes - begin);
    const Wide<T> new_max = highest(block, count, logit, max);
    if (new_max == kLowest) continue;
    if (max != kLowest && new_max != max) {
      const double shift = static_cast<double>(max) - new_max;
      const double factor = __builtin_exp(shift);
      totals[1] = totals[1] * factor + weighted(totals[0] * factor, shift);
      totals[0] *= factor;
    }
    max = new_max;
    sum_vectors<T>(count, totals, [&](auto at, auto& sums) {
      at.prefetch(block, count);
      const Lanes<T> gap = at.keep(logit(at.load(block)), kLowest) - max;
      const Lanes<T> weight = simd::exp(gap);
      sums[0] += weight;
      if constexpr (WithMoment) sums[1] += weighted(weight, gap);
    });
  }
  return {max, totals[0], totals[1]};
}

/// The log-probability of a target, of which `smoothing` is spread over all classes.
template <class T, class Logit>
double log_probability(const T* row, int64_t classes, Logit logit, const Softmax& softmax,
                       int64_t target, double smoothing) {
  double gap = logit(simd::load(row + target, 1))[0] - softmax.max;
  if (smoothing > 0) {
    const auto max = static_cast<Wide<T>>(softmax.max);
    double gaps[1] = {};
    sum_vectors<T>(classes, gaps,
                   [&](auto at, auto& sums) { sums[0] += at.keep(logit(at.load(row)) - max, 0); });
    gap = (1 - smoothing) * gap + smoothing * gaps[0] / static_cast<double>(classes);
  }
  return gap - __builtin_log(softmax.sum);
}

}  // namespace opbridge::library::inline OPBRIDGE_TARGET
