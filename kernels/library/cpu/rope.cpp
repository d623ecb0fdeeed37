// Rotary position embedding on the CPU.
#include <opbridge/kernel.h>

#include "checks.h"
#include "cpu/loops.h"
#include "signatures.h"

namespace opbridge::library {
namespace {

/// Maps each pair (x[i], x[pairs + i]) of the rows [first, last) through a 2 x 2 matrix, or through
/// its transpose. `ahead` is the distance in `x` to the next head. The angles' rows are compact.
template <bool Transposed, class T>
[[gnu::flatten]] void rotate_rows(StridedIn<T, 2> x, StridedIn<T, 2> cos, StridedIn<T, 2> sin,
                                  Out<T, 2> y, int64_t first, int64_t last, int64_t ahead) {
  const int64_t pairs = cos.size(1) / 2;
  Gatherer<T> gather[2];
  for (int64_t begin = 0; begin < pairs; begin += Gatherer<T>::kCapacity) {
    const int64_t count = smaller(pairs - begin, Gatherer<T>::kCapacity);
    for (int64_t row = first; row < last; ++row) {
      const T* low = gather[0](&x(row, begin), x.stride(1), count);
      const T* high = gather[1](&x(row, pairs + begin), x.stride(1), count);
      const T* cosines = &cos(row, 0) + begin;
      const T* sines = &sin(row, 0) + begin;
      T* to = &y(row, begin);
      for_each_vector<T>(0, count, [&](auto at) {
        at.prefetch(low, ahead);
        at.prefetch(high, ahead);
        const Lanes<T> a = at.load(low);
        const Lanes<T> b = at.load(high);
        const Lanes<T> upper = -at.load(sines);
        const Lanes<T> lower = at.load(sines + pairs);
        at.store(to, a * at.load(cosines) + b * (Transposed ? lower : upper));
        at.store(to + pairs, b * at.load(cosines + pairs) + a * (Transposed ? upper : lower));
      });
    }
  }
  for (int64_t row = first; row < last; ++row) {
    for (int64_t i = 2 * pairs; i < x.size(1); ++i) y(row, i) = x(row, i);
  }
}

/// Every head reads the angles, so those with gaps in their rows are copied once.
template <class T>
StridedIn<T, 3> with_compact_rows(Context context, StridedIn<T, 3> angles) {
  if (angles.stride(2) == 1) return angles;
  const bool shared = angles.stride(0) == 0;
  const int64_t sizes[] = {angles.size(0), angles.size(1), angles.size(2)};
  const int64_t strides[] = {shared ? 0 : sizes[1] * sizes[2], sizes[2], 1};
  const int64_t rows = (shared ? 1 : sizes[0]) * sizes[1];
  T* copy = context.workspace<T>(rows * sizes[2]);
  for (int64_t row = 0; row < rows; ++row) {
    const StridedIn<T, 1> from = angles[row / sizes[1]][row % sizes[1]];
    for (int64_t i = 0; i < sizes[2]; ++i) copy[row * sizes[2] + i] = from[i];
  }
  return {copy, sizes, strides};
}

template <class T, bool Transposed = false>
void rope(Context context, StridedIn<T, 4> x, StridedIn<T, 3> cos, StridedIn<T, 3> sin,
          int64_t unrotated, Out<T, 4> y) {
  check_unrotated(unrotated);
  cos = with_compact_rows(context, cos);
  sin = with_compact_rows(context, sin);
  const int64_t heads = x.size(1);
  const int64_t length = x.size(2);
  const int64_t width = x.size(3);
  // Every head does some positions at a time. Their angles then stay in the cache, and memory is
  // walked in long runs whether heads or positions are the outer axis.
  constexpr int64_t kTile = 64;
  const int64_t tiles = divide_up(length, kTile);
  const int64_t grain = rows_per_grain(smaller(kTile, length) * width);
  context.parallel_for(x.size(0) * tiles * heads, grain, [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) {
      const int64_t head = item % heads;
      const int64_t first = item / heads % tiles * kTile;
      const int64_t batch = item / heads / tiles;
      rotate_rows<Transposed>(x[batch][head], cos[batch], sin[batch], y[batch][head], first,
                              smaller(first + kTile, length), x.stride(1));
    }
  });
}

template <class T>
constexpr auto& kTransposedRope = rope<T, true>;

}  // namespace

OPBRIDGE_EXPORT(rope, kRope, OPBRIDGE_FLOATING_TYPES);
OPBRIDGE_EXPORT(kTransposedRope, kRopeBackward, OPBRIDGE_FLOATING_TYPES);
OPBRIDGE_EXPORT(rope, kRopeBackwardBackward, OPBRIDGE_FLOATING_TYPES);

}  // namespace opbridge::library
