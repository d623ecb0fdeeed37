// cross_entropy on the CPU. Each pass reads the logits from memory once, and the softmax is never
// stored.
#include <opbridge/kernel.h>

#include "checks.h"
#include "cpu/softmax.h"
#include "signatures.h"

namespace opbridge::library {
namespace {

/// Calls `keep(row, loss)` for each row, and returns how many are not ignored.
template <class T, class Keep>
int64_t forward(Context context, In<T, 2> logits, In<int64_t, 1> target, int64_t ignore_index,
                double smoothing, Out<double, 2> softmax, Keep keep) {
  const int64_t classes = logits.size(1);
  check_smoothing(smoothing);
  const int64_t count = check_targets(target, classes, ignore_index);
  context.parallel_for(logits.size(0), rows_per_grain(classes), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const T* from = logits[row].data();
      if (target[row] == ignore_index) {
        softmax(row, 0) = highest(from, classes, AsStored{});
        softmax(row, 1) = __builtin_isfinite(softmax(row, 0)) ? 0 : __builtin_nan("");
        keep(row, 0);
        continue;
      }
      const Softmax found = softmax_of<false>(from, classes, AsStored{});
      softmax(row, 0) = found.max;
      softmax(row, 1) = 1 / found.sum;
      keep(row, 0 - log_probability(from, classes, AsStored{}, found, target[row], smoothing));
    }
  });
  return count;
}

template <class T>
void cross_entropy(Context context, In<T, 2> logits, In<int64_t, 1> target, int64_t ignore_index,
                   Reduction reduction, double label_smoothing, Out<T, 0> loss,
                   Out<double, 2> softmax, Out<int64_t, 0> count) {
  auto* losses = context.workspace<double>(logits.size(0));
  count() = forward(context, logits, target, ignore_index, label_smoothing, softmax,
                    [losses](int64_t row, double value) { losses[row] = value; });
  double total = 0;
  for (int64_t row = 0; row < logits.size(0); ++row) total += losses[row];
  if (reduction == Reduction::kMean) total /= static_cast<double>(count());
  loss() = static_cast<Wide<T>>(total);
}

template <class T>
void cross_entropy_rows(Context context, In<T, 2> logits, In<int64_t, 1> target,
                        int64_t ignore_index, double label_smoothing, Out<T, 1> loss,
                        Out<double, 2> softmax) {
  forward(context, logits, target, ignore_index, label_smoothing, softmax,
          [loss](int64_t row, double value) { loss[row] = static_cast<Wide<T>>(value); });
}

template <class T>
void backward_row(const T* logits, int64_t classes, int64_t target, In<double, 1> softmax,
                  double smoothing, double weight, T* grad) {
  const auto max = static_cast<Wide<T>>(softmax[0]);
  const auto scale = static_cast<Wide<T>>(softmax[1] * weight);
  const double spread = smoothing > 0 ? weight * smoothing / static_cast<double>(classes) : 0;
  for_each_vector<T>(0, classes, [&, each = static_cast<Wide<T>>(spread)](auto at) {
    at.prefetch(logits);
    at.store(grad, simd::exp(at.load(logits) - max) * scale - each);
  });
  const double probability = __builtin_exp(logits[target] - softmax[0]) * softmax[1];
  grad[target] = static_cast<Wide<T>>(probability * weight - weight * (1 - smoothing) - spread);
}

/// `weight(row)` is the gradient of that row's loss.
template <class T, class Weight>
void backward(Context context, Weight weight, In<T, 2> logits, In<int64_t, 1> target,
              int64_t ignore_index, In<double, 2> softmax, double smoothing,
              Out<T, 2> grad_logits) {
  const int64_t classes = logits.size(1);
  check_targets(target, classes, ignore_index);
  context.parallel_for(logits.size(0), rows_per_grain(classes), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      T* grad = grad_logits[row].data();
      if (target[row] == ignore_index) {
        const Lanes<T> fill = simd::splat(static_cast<Wide<T>>(softmax(row, 1)));
        for_each_vector<T>(0, classes, [&](auto at) { at.store(grad, fill); });
      } else {
        backward_row(logits[row].data(), classes, target[row], softmax[row], smoothing, weight(row),
                     grad);
      }
    }
  });
}

template <class T>
void cross_entropy_backward(Context context, In<T, 0> grad_loss, In<T, 2> logits,
                            In<int64_t, 1> target, int64_t ignore_index, In<double, 2> softmax,
                            In<int64_t, 0> count, Reduction reduction, double label_smoothing,
                            Out<T, 2> grad_logits) {
  const double divisor = reduction == Reduction::kMean ? static_cast<double>(count()) : 1;
  const auto weight = [each = grad_loss() / divisor](int64_t) { return each; };
  backward(context, weight, logits, target, ignore_index, softmax, label_smoothing, grad_logits);
}

template <class T>
void cross_entropy_rows_backward(Context context, In<T, 1> grad_loss, In<T, 2> logits,
                                 In<int64_t, 1> target, int64_t ignore_index, In<double, 2> softmax,
                                 double label_smoothing, Out<T, 2> grad_logits) {
  const auto weight = [grad_loss](int64_t row) -> Wide<T> { return grad_loss[row]; };
  backward(context, weight, logits, target, ignore_index, softmax, label_smoothing, grad_logits);
}

}  // namespace

OPBRIDGE_EXPORT(cross_entropy, kCrossEntropy, OPBRIDGE_FLOATING_TYPES);
OPBRIDGE_EXPORT(cross_entropy_backward, kCrossEntropyBackward, OPBRIDGE_FLOATING_TYPES);
OPBRIDGE_EXPORT(cross_entropy_rows, kCrossEntropyRows, OPBRIDGE_FLOATING_TYPES);
OPBRIDGE_EXPORT(cross_entropy_rows_backward, kCrossEntropyRowsBackward, OPBRIDGE_FLOATING_TYPES);

}  // namespace opbridge::library
