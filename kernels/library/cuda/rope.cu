// Rotary position embedding on CUDA.
#include <opbridge/cuda.h>

#include <type_traits>

#include "checks.h"
#include "counts.h"
#include "signatures.h"

namespace opbridge::library {
namespace {

constexpr int kThreads = 128;
/// A thread applies its angles to this many heads, so that it mostly loads x and not angles.
constexpr int kHeads = 4;

/// Maps each pair (x[i], x[pairs + i]) through a 2 x 2 matrix, or through its transpose.
template <class T, int N>
__global__ void __launch_bounds__(kThreads)
    rope_kernel(StridedIn<T, 4> x, StridedIn<T, 3> cos, StridedIn<T, 3> sin, Out<T, 4> y,
                bool transposed) {
  using Pack = cuda::Pack<T, N>;
  const int64_t pairs = cos.size(2) / 2;
  const int64_t groups = divide_up(x.size(1), kHeads);
  const int64_t row = cuda::thread_index() / (pairs / N);
  const int64_t low = cuda::thread_index() % (pairs / N) * N;
  const int64_t high = pairs + low;
  const int64_t at = row % x.size(2);
  const int64_t first = row / x.size(2) % groups * kHeads;
  const int64_t batch = row / x.size(2) / groups;
  if (batch >= x.size(0)) return;

  const auto heads = static_cast<int>(smaller(kHeads, x.size(1) - first));
  Pack a[kHeads];
  Pack b[kHeads];
#pragma unroll
  for (int head = 0; head < kHeads; ++head) {
    if (head >= heads) break;
    a[head] = Pack::load(&x(batch, first + head, at, low));
    b[head] = Pack::load(&x(batch, first + head, at, high));
  }
  const Pack cos_low = Pack::load(&cos(batch, at, low));
  const Pack cos_high = Pack::load(&cos(batch, at, high));
  const Pack sin_low = Pack::load(&sin(batch, at, transposed ? high : low));
  const Pack sin_high = Pack::load(&sin(batch, at, transposed ? low : high));
  const Wide<T> sign = transposed ? -1 : 1;
#pragma unroll
  for (int head = 0; head < kHeads; ++head) {
    if (head >= heads) break;
#pragma unroll
    for (int lane = 0; lane < N; ++lane) {
      const Wide<T> u = a[head].values[lane];
      const Wide<T> v = b[head].values[lane];
      a[head].values[lane] = u * cos_low.values[lane] - v * (sign * sin_low.values[lane]);
      b[head].values[lane] = v * cos_high.values[lane] + u * (sign * sin_high.values[lane]);
    }
    a[head].store(&y(batch, first + head, at, low));
    b[head].store(&y(batch, first + head, at, high));
  }
}

/// Copies the last `count` elements of each row.
template <class T>
__global__ void unrotated_kernel(StridedIn<T, 4> x, int64_t count, Out<T, 4> y) {
  const int64_t row = cuda::thread_index() / count;
  const int64_t column = x.size(3) - count + cuda::thread_index() % count;
  const int64_t head = row / x.size(2);
  if (head >= x.size(0) * x.size(1)) return;
  y.data()[row * x.size(3) + column] =
      x(head / x.size(1), head % x.size(1), row % x.size(2), column);
}

/// Whether each row is compact, and starts where a pack may.
template <class T, int Rank, bool IsStrided>
bool has_packed_rows(const Tensor<T, Rank, IsStrided>& x) {
  using Pack = cuda::Pack<std::remove_const_t<T>>;
  bool packed = x.stride(Rank - 1) == 1 && Pack::is_aligned(x.data());
  for (int axis = 0; axis < Rank - 1; ++axis) {
    packed &= x.size(axis) == 1 || x.stride(axis) % Pack::kSize == 0;
  }
  return packed;
}

template <class T, bool Transposed = false>
void rope(Context context, StridedIn<T, 4> x, StridedIn<T, 3> cos, StridedIn<T, 3> sin,
          int64_t unrotated, Out<T, 4> y) {
  check_unrotated(unrotated);
  using Pack = cuda::Pack<T>;
  const int64_t pairs = cos.size(2) / 2;
  const bool packs = pairs % Pack::kSize == 0 && has_packed_rows(x) && has_packed_rows(cos) &&
                     has_packed_rows(sin) && has_packed_rows(y);
  const int64_t rows = x.size(0) * divide_up(x.size(1), kHeads) * x.size(2);
  cuda::launch(context, packs ? rope_kernel<T, Pack::kSize> : rope_kernel<T, 1>,
               cuda::cover(rows * (packs ? pairs / Pack::kSize : pairs), kThreads), x, cos, sin, y,
               Transposed);
  cuda::launch(context, unrotated_kernel<T>,
               cuda::cover(x.size(0) * x.size(1) * x.size(2) * unrotated), x, unrotated, y);
}

template <class T>
constexpr auto& kTransposedRope = rope<T, true>;

}  // namespace

OPBRIDGE_EXPORT_CUDA(rope, kRope, OPBRIDGE_FLOATING_TYPES);
OPBRIDGE_EXPORT_CUDA(kTransposedRope, kRopeBackward, OPBRIDGE_FLOATING_TYPES);
OPBRIDGE_EXPORT_CUDA(rope, kRopeBackwardBackward, OPBRIDGE_FLOATING_TYPES);

}  // namespace opbridge::library
