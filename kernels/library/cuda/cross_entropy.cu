// cross_entropy on CUDA. Each pass reads the logits once, and the softmax is never stored.

// A bad target must stop the kernel in every build.
#undef NDEBUG
#include <opbridge/cuda.h>

#include <cassert>
#include <cmath>

#include "cuda/rows.h"
#include "signatures.h"

namespace opbridge::library {
namespace {

constexpr float kLowest = -INFINITY;

/// Left to choose, the compiler spills registers to fit one more block on a multiprocessor.
template <class T>
constexpr int kResidentBlocks = sizeof(T) == 8 ? 1 : 2;

/// With 16-bit logits the precise exp would be slower than memory, and its last bits are not kept.
template <class T>
__device__ Wide<T> exp_for(Wide<T> x) {
  if constexpr (sizeof(T) == 2) {
    return __expf(x);
  } else {
    return exp(x);
  }
}

/// The host cannot read the targets without waiting, so this is a device assertion, as in PyTorch.
__device__ void check_target(int64_t target, int64_t classes) {
  assert(target >= 0 && target < classes && "cross_entropy: a target is out of range");
}

/// Splits a row of any width and address into aligned packs, [begin, end), and the edges around
/// them.
template <class T>
struct Split {
  int64_t begin;
  int64_t end;

  /// `twin` is split alike. If its packs would not be aligned too, the row is all edge.
  __device__ Split(const T* row, const T* twin, int64_t width) {
    const auto lead = [](const T* at) { return (0 - reinterpret_cast<uintptr_t>(at)) % 16; };
    begin = lead(row) == lead(twin) ? smaller(lead(row) / sizeof(T), width) : width;
    end = width - (width - begin) % kPackSize<T>;
  }

  /// Calls `body(column)` for this thread's share of the edges.
  template <class Body>
  __device__ void for_edges(int64_t width, Body body) const {
#pragma unroll 1
    for (int64_t i = threadIdx.x; i < width - (end - begin); i += blockDim.x) {
      body(i < begin ? i : i - begin + end);
    }
  }
};

/// The sum of exp(logit - shift()) over the logits seen so far. A NaN reaches `sum`, not `max`.
template <class T>
struct Softmax {
  Wide<T> max = kLowest;
  Wide<T> sum = 0;

  __device__ Wide<T> shift() const { return max == kLowest ? 0 : max; }

  __device__ void raise_to(Wide<T> logit) {
    if (!(logit > max)) return;
    sum *= exp_for<T>(max - logit);
    max = logit;
  }

  template <class Values>
  __device__ void add(const Values& logits, int count) {
    Wide<T> highest = logits[0];
#pragma unroll
    for (int i = 1; i < count; ++i) highest = fmax(highest, logits[i]);
    raise_to(highest);
    Wide<T> added = 0;
#pragma unroll
    for (int i = 0; i < count; ++i) added += exp_for<T>(logits[i] - shift());
    sum += added;
  }
};

template <class T>
__global__ void __launch_bounds__(kMaxThreads, kResidentBlocks<T>)
    forward_kernel(In<T, 2> logits, const int64_t* target, int64_t ignore_index, double* softmax,
                   double* losses) {
  using Row = Tile<T, kPackSize<T>>;
  const int64_t row = row_index();
  const int64_t classes = row < logits.size(0) ? logits.size(1) : 0;
  const T* from = logits.data() + row * classes;

  const Split<T> split(from, from, classes);
  Softmax<T> seen;
#pragma unroll 1
  for (int64_t at = split.begin; at < split.end; at += Row::span()) {
    seen.add(Row::load(from + at, split.end - at, kLowest), Row::kSize);
  }
  split.for_edges(classes, [&](int64_t column) {
    const Wide<T> logit = from[column];
    seen.add(&logit, 1);
  });
  seen.raise_to(cuda::block_reduce(seen.max, [](auto a, auto b) { return fmax(a, b); }));
  const Wide<T> sum = cuda::block_sum(seen.sum);
  if (threadIdx.x > 0 || row >= logits.size(0)) return;

  softmax[2 * row] = seen.max;
  if (target[row] == ignore_index) {
    softmax[2 * row + 1] = sum > 0 ? 0 : NAN;
    losses[row] = 0;
    return;
  }
  check_target(target[row], classes);
  softmax[2 * row + 1] = 1 / sum;
  losses[row] = log(sum) + (static_cast<double>(seen.max) - from[target[row]]);
}

template <class T>
__global__ void mean_kernel(const double* losses, In<int64_t, 1> target, int64_t ignore_index,
                            T* loss, int64_t* count) {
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
  *loss = static_cast<Wide<T>>(total / counted);
  *count = counted;
}

/// Up to four tiles per thread: a block of a long row then spends little of its life reducing.
template <class T>
cuda::Grid grid_for(In<T, 2> logits) {
  const dim3 block = block_for<T>(divide_up(logits.size(1), 4), 128);
  return {divide_up(logits.size(0), block.y), block};
}

template <class T>
void cross_entropy(Context context, In<T, 2> logits, In<int64_t, 1> target, int64_t ignore_index,
                   Out<T, 0> loss, Out<double, 2> softmax, Out<int64_t, 0> count) {
  auto* losses = context.workspace<double>(logits.size(0));
  cuda::launch(context, forward_kernel<T>, grid_for(logits), logits, target.data(), ignore_index,
               softmax.data(), losses);
  cuda::launch(context, mean_kernel<T>, {1, 1024}, losses, target, ignore_index, loss.data(),
               count.data());
}

template <class T>
__global__ void __launch_bounds__(kMaxThreads, kResidentBlocks<T>)
    backward_kernel(const T* grad_loss, In<T, 2> logits, const int64_t* target,
                    int64_t ignore_index, const double* softmax, const int64_t* count,
                    T* grad_logits) {
  using Row = Tile<T, kPackSize<T>>;
  using W = Wide<T>;
  const int64_t row = row_index();
  if (row >= logits.size(0)) return;
  const int64_t classes = logits.size(1);
  const T* from = logits.data() + row * classes;
  T* to = grad_logits + row * classes;

  const int64_t label = target[row];
  const bool ignored = label == ignore_index;
  if (!ignored) check_target(label, classes);
  const auto max = static_cast<W>(softmax[2 * row]);
  const auto inverse_sum = static_cast<W>(softmax[2 * row + 1]);
  const W weight = static_cast<W>(*grad_loss) / *count;
  const auto gradient = [&](W logit, bool is_label) {
    const W share = exp_for<T>(logit - max) * inverse_sum * weight;
    return ignored ? inverse_sum : is_label ? share - weight : share;
  };

  const Split<T> split(from, to, classes);
#pragma unroll 1
  for (int64_t at = split.begin; at < split.end; at += Row::span()) {
    Row tile = Row::load(from + at, ignored ? 0 : split.end - at);
    const int near = label >= at ? static_cast<int>(smaller(label - at, Row::span())) : -1;
#pragma unroll
    for (int i = 0; i < Row::kSize; ++i) tile.set(i, gradient(tile[i], Row::column(i) == near));
    tile.store(to + at, split.end - at);
  }
  split.for_edges(classes, [&](int64_t i) { to[i] = gradient(from[i], i == label); });
}

template <class T>
void cross_entropy_backward(Context context, In<T, 0> grad_loss, In<T, 2> logits,
                            In<int64_t, 1> target, int64_t ignore_index, In<double, 2> softmax,
                            In<int64_t, 0> count, Out<T, 2> grad_logits) {
  cuda::launch(context, backward_kernel<T>, grid_for(logits), grad_loss.data(), logits,
               target.data(), ignore_index, softmax.data(), count.data(), grad_logits.data());
}

}  // namespace

OPBRIDGE_EXPORT_CUDA(cross_entropy, kCrossEntropy, OPBRIDGE_FLOATING_TYPES);
OPBRIDGE_EXPORT_CUDA(cross_entropy_backward, kCrossEntropyBackward, OPBRIDGE_FLOATING_TYPES);

}  // namespace opbridge::library
