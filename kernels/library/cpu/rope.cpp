// Rotary position embedding on the CPU.
#include <opbridge/kernel.h>

#include "kernels/library/cpu/loops.h"
#include "kernels/library/signatures.h"

namespace opbridge::library {
namespace {

/// Maps each pair (x[i], x[pairs + i]) through a 2 x 2 matrix, or through its transpose.
template <bool Transposed, class T>
void rotate_row(StridedIn<T, 1> x, const T* cos, const T* sin, T* y) {
  const int64_t pairs = x.size(0) / 2;
  Gatherer<T> gather[2];
  for (int64_t begin = 0; begin < pairs; begin += Gatherer<T>::kCapacity) {
    const int64_t count = smaller(pairs - begin, Gatherer<T>::kCapacity);
    const int64_t partner = pairs + begin;
    const T* low = gather[0](&x[begin], x.stride(0), count);
    const T* high = gather[1](&x[partner], x.stride(0), count);
    for_each_vector<T>(0, count, [&](auto at) {
      const Lanes<T> a = at.load(low);
      const Lanes<T> b = at.load(high);
      const Lanes<T> upper = -at.load(sin + begin);
      const Lanes<T> lower = at.load(sin + partner);
      at.store(y + begin, a * at.load(cos + begin) + b * (Transposed ? lower : upper));
      at.store(y + partner, b * at.load(cos + partner) + a * (Transposed ? upper : lower));
    });
  }
}

template <class T, bool Transposed = false>
void rope(Context context, StridedIn<T, 4> x, In<T, 2> cos, In<T, 2> sin, Out<T, 4> y) {
  const int64_t heads = x.size(1);
  const int64_t length = x.size(2);
  const int64_t width = x.size(3);
  // Every head does a few positions at a time. Their angles then stay in the cache, and memory is
  // walked in long runs whether heads or positions are the outer axis.
  constexpr int64_t kTile = 16;
  const int64_t tiles = divide_up(length, kTile);
  const int64_t grain = rows_per_grain(smaller(kTile, length) * width);
  context.parallel_for(x.size(0) * tiles * heads, grain, [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) {
      const int64_t head = item % heads;
      const int64_t first = item / heads % tiles * kTile;
      const int64_t batch = item / heads / tiles;
      const StridedIn<T, 2> from = x[batch][head];
      const Out<T, 2> to = y[batch][head];
      for (int64_t at = first; at < smaller(first + kTile, length); ++at) {
        rotate_row<Transposed>(from[at], cos[at].data(), sin[at].data(), to[at].data());
      }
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
