// cross_entropy on CUDA. Each pass reads the logits once, and the softmax is never stored.
#include <opbridge/cuda.h>

#include "checks.h"
#include "cuda/softmax.h"
#include "signatures.h"

namespace opbridge::library {
namespace {

/// The rows' losses go to `exact`, or to `rounded` if that is null.
template <class T>
__global__ void __launch_bounds__(kMaxThreads, kResidentBlocks<T>)
    forward_kernel(In<T, 2> logits, const int64_t* target, int64_t ignore_index, double smoothing,
                   double* softmax, double* exact, T* rounded) {
  const int64_t row = row_index();
  const bool exists = row < logits.size(0);
  const int64_t classes = exists ? logits.size(1) : 0;
  const T* from = logits.data() + row * classes;

  const auto seen = Softmax<T, false>::of(from, classes, AsStored{});
  const bool counts = exists && target[row] != ignore_index;
  if (counts) check_target(target[row], classes);
  const Wide<T> picked = counts ? static_cast<Wide<T>>(from[target[row]]) : 0;
  const double log_probability = seen.log_probability(from, classes, AsStored{}, picked, smoothing);
  if (threadIdx.x > 0 || !exists) return;

  softmax[2 * row] = seen.max;
  softmax[2 * row + 1] = counts ? 1 / seen.sum : seen.sum > 0 ? 0 : NAN;
  const double loss = counts ? 0 - log_probability : 0;
  if (exact != nullptr) {
    exact[row] = loss;
  } else {
    rounded[row] = static_cast<Wide<T>>(loss);
  }
}

template <class T>
__global__ void reduce_kernel(const double* losses, In<int64_t, 1> target, int64_t ignore_index,
                              Reduction reduction, T* loss, int64_t* count) {
  double total = 0;
  int64_t counted = 0;
#pragma unroll 4
  for (int64_t row = threadIdx.x; row < target.size(0); row += blockDim.x) {
    total += losses[row];
    counted += target[row] != ignore_index;
  }
  total = cuda::block_sum(total);
  counted = cuda::block_sum(counted);
  if (threadIdx.x > 0) return;
  *loss = static_cast<Wide<T>>(reduction == Reduction::kMean ? total / counted : total);
  *count = counted;
}

template <class T>
void forward(Context context, In<T, 2> logits, In<int64_t, 1> target, int64_t ignore_index,
             double smoothing, Out<double, 2> softmax, double* exact, T* rounded) {
  check_smoothing(smoothing);
  cuda::launch(context, forward_kernel<T>, grid_for<T>(logits.size(0), logits.size(1)), logits,
               target.data(), ignore_index, smoothing, softmax.data(), exact, rounded);
}

template <class T>
void cross_entropy(Context context, In<T, 2> logits, In<int64_t, 1> target, int64_t ignore_index,
                   Reduction reduction, double label_smoothing, Out<T, 0> loss,
                   Out<double, 2> softmax, Out<int64_t, 0> count) {
  auto* losses = context.workspace<double>(logits.size(0));
  forward<T>(context, logits, target, ignore_index, label_smoothing, softmax, losses, nullptr);
  cuda::launch(context, reduce_kernel<T>, {1, 1024}, losses, target, ignore_index, reduction,
               loss.data(), count.data());
}

template <class T>
void cross_entropy_rows(Context context, In<T, 2> logits, In<int64_t, 1> target,
                        int64_t ignore_index, double label_smoothing, Out<T, 1> loss,
                        Out<double, 2> softmax) {
  forward<T>(context, logits, target, ignore_index, label_smoothing, softmax, nullptr, loss.data());
}

/// The gradient of each row's loss.
template <class T>
struct Upstream {
  const T* values;
  /// 0 if all rows share one value.
  int64_t stride;
  /// Null for 1.
  const int64_t* divisor;

  __device__ Wide<T> operator[](int64_t row) const {
    return static_cast<Wide<T>>(values[row * stride]) / (divisor != nullptr ? *divisor : 1);
  }
};

template <class T>
__global__ void __launch_bounds__(kMaxThreads, kResidentBlocks<T>)
    backward_kernel(Upstream<T> upstream, In<T, 2> logits, const int64_t* target,
                    int64_t ignore_index, const double* softmax, double smoothing, T* grad_logits) {
  using W = Wide<T>;
  const int64_t row = row_index();
  if (row >= logits.size(0)) return;
  const int64_t classes = logits.size(1);
  const T* from = logits.data() + row * classes;
  T* to = grad_logits + row * classes;

  const auto max = static_cast<W>(softmax[2 * row]);
  const auto inverse_sum = static_cast<W>(softmax[2 * row + 1]);
  if (target[row] == ignore_index) {
    map_row(from, to, classes, -1, [&](W, bool) { return inverse_sum; });
    return;
  }
  check_target(target[row], classes);
  const W weight = upstream[row];
  const W spread = smoothing > 0 ? weight * static_cast<W>(smoothing) / classes : 0;
  const W on_target = weight * static_cast<W>(1 - smoothing) + spread;
  map_row(from, to, classes, target[row], [&](W logit, bool is_target) {
    return exp_for<T>(logit - max) * inverse_sum * weight - (is_target ? on_target : spread);
  });
}

template <class T>
void backward(Context context, Upstream<T> upstream, In<T, 2> logits, In<int64_t, 1> target,
              int64_t ignore_index, In<double, 2> softmax, double smoothing, Out<T, 2> grad) {
  cuda::launch(context, backward_kernel<T>, grid_for<T>(logits.size(0), logits.size(1)), upstream,
               logits, target.data(), ignore_index, softmax.data(), smoothing, grad.data());
}

template <class T>
void cross_entropy_backward(Context context, In<T, 0> grad_loss, In<T, 2> logits,
                            In<int64_t, 1> target, int64_t ignore_index, In<double, 2> softmax,
                            In<int64_t, 0> count, Reduction reduction, double label_smoothing,
                            Out<T, 2> grad_logits) {
  const int64_t* divisor = reduction == Reduction::kMean ? count.data() : nullptr;
  backward<T>(context, {grad_loss.data(), 0, divisor}, logits, target, ignore_index, softmax,
              label_smoothing, grad_logits);
}

template <class T>
void cross_entropy_rows_backward(Context context, In<T, 1> grad_loss, In<T, 2> logits,
                                 In<int64_t, 1> target, int64_t ignore_index, In<double, 2> softmax,
                                 double label_smoothing, Out<T, 2> grad_logits) {
  backward<T>(context, {grad_loss.data(), 1, nullptr}, logits, target, ignore_index, softmax,
              label_smoothing, grad_logits);
}

}  // namespace

OPBRIDGE_EXPORT_CUDA(cross_entropy, kCrossEntropy, OPBRIDGE_FLOATING_TYPES);
OPBRIDGE_EXPORT_CUDA(cross_entropy_backward, kCrossEntropyBackward, OPBRIDGE_FLOATING_TYPES);
OPBRIDGE_EXPORT_CUDA(cross_entropy_rows, kCrossEntropyRows, OPBRIDGE_FLOATING_TYPES);
OPBRIDGE_EXPORT_CUDA(cross_entropy_rows_backward, kCrossEntropyRowsBackward,
                     OPBRIDGE_FLOATING_TYPES);

}  // namespace opbridge::library
