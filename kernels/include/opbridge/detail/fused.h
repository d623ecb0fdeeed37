// What generated CPU kernels are made of. Not for other use: it changes with the generator.
//
// Every value is a vector of N lanes of float, double, int or long. A bool is an int, 0 or 1.
#pragma once

#include <opbridge/abi.h>
#include <opbridge/simd.h>

namespace opbridge {
inline namespace OPBRIDGE_TARGET {
namespace simd::fused {

template <class T>
using Register = decltype(+Wide<T>{});

template <class T, int N, class From>
OPBRIDGE_SIMD_INLINE Vec<T, N> constant(From value) {
  return splat<N>(static_cast<T>(value));
}

/// As `convert`. GCC makes one instruction of this where the width changes, and several of that.
template <class To, int... Lane, class V>
OPBRIDGE_SIMD_INLINE Vec<To, kLanesOf<V>> resize(V v) {
  if constexpr (sizeof(To) == sizeof(ElementOf<V>)) {
    return convert<To>(v);
  } else if constexpr (sizeof(To) < 4 && OPBRIDGE_SIMD_BYTES < 64) {
    return convert<To>(convert<short>(v));
  } else if constexpr (sizeof...(Lane) < kLanesOf<V>) {
    return resize<To, Lane..., sizeof...(Lane)>(v);
  } else {
    return Vec<To, kLanesOf<V>>{static_cast<To>(v[Lane])...};
  }
}

/// Rounds or wraps to a value that `To` can hold.
template <class To, class V>
OPBRIDGE_SIMD_INLINE Vec<Register<To>, kLanesOf<V>> cast(V v) {
  if constexpr (__is_same(To, bool)) {
    return resize<int>(v != 0) & 1;
  } else if constexpr (__is_same(To, Register<To>)) {
    return resize<To>(v);
  } else if constexpr (__is_same(Register<To>, float)) {
    using Codec = detail::Codec<To, kLanesOf<V>>;
    return Codec::decode(Codec::encode(convert<float>(v)));
  } else if constexpr (__is_same(To, unsigned char)) {
    return convert<int>(v) & 0xff;
  } else {
    constexpr int kSpare = 32 - 8 * sizeof(To);
    return convert<int>(v) << kSpare >> kSpare;
  }
}

/// `count`, if given, is the number of lanes that exist.
template <int N, class T, class... Count>
OPBRIDGE_SIMD_INLINE auto read(const T* from, Count... count) {
  return resize<Register<T>>(load<N>(from, count...));
}

template <class T, class V, class... Count>
OPBRIDGE_SIMD_INLINE void write(T* to, V v, Count... count) {
  store(to, resize<Wide<T>>(v), count...);
}

template <int N, class T>
OPBRIDGE_SIMD_INLINE auto broadcast(const T* from) {
  return constant<Register<T>, N>(*from);
}

template <int N, class T>
OPBRIDGE_SIMD_INLINE auto read_strided(const T* from, long stride, long count = N) {
  T items[N] = {};
  for (long lane = 0; lane < count; ++lane) items[lane] = from[lane * stride];
  return read<N>(items);
}

template <class T, class V>
OPBRIDGE_SIMD_INLINE void write_lane(T* to, V v, long lane) {
  *to = static_cast<T>(v[lane]);
}

template <class T, class V>
OPBRIDGE_SIMD_INLINE void write_strided(T* to, V v, long stride, long count) {
  for (long lane = 0; lane < count; ++lane) write_lane(to + lane * stride, v, lane);
}

template <int... Lane, class V>
OPBRIDGE_SIMD_INLINE V reversed(V v) {
  if constexpr (sizeof...(Lane) < kLanesOf<V>) {
    return reversed<sizeof...(Lane), Lane...>(v);
  } else {
    return __builtin_shufflevector(v, v, Lane...);
  }
}

/// Adds `step` from each lane to the next.
template <class V>
OPBRIDGE_SIMD_INLINE V ramp(V first, long step) {
  constexpr detail::LaneNumbers<V> kNumbers;
  return first + detail::as<V>(kNumbers) * static_cast<ElementOf<V>>(step);
}

/// Whether `value` is 0 or more. It is that at position `at`, and grows by `step` with each after
/// it. `stop` is lowered to where the answer changes.
OPBRIDGE_SIMD_INLINE bool holds_until(long value, long step, long at, long& stop) {
  const bool holds = value >= 0;
  if (holds ? step < 0 : step > 0) {
    const long length = holds ? value / -step + 1 : (step - 1 - value) / step;
    if (length < stop - at) stop = at + length;
  }
  return holds;
}

OPBRIDGE_SIMD_INLINE long wrapped(long index, long extent) {
  return index < 0 ? index + extent : index;
}

OPBRIDGE_SIMD_INLINE bool is_outside(long position, long extent) {
  return __builtin_expect(
      static_cast<unsigned long>(position) >= static_cast<unsigned long>(extent), 0);
}

template <class V>
OPBRIDGE_SIMD_INLINE bool has_zero(V v, long count) {
  return __builtin_expect(detail::any(keep_first(v, count, 1) == 0), 0);
}

// A reducer has `add`, `merge`, `lanes` for each lane's result and `total` for that of them all.
// `turn` counts its additions.

/// Exact for integers.
template <class V, class T = ElementOf<V>>
struct Sum {
  V sum{};

  OPBRIDGE_SIMD_INLINE void add(V v, long /*turn*/ = 0) { sum += v; }
  OPBRIDGE_SIMD_INLINE void merge(const Sum& other) { add(other.sum); }
  [[nodiscard]] OPBRIDGE_SIMD_INLINE V lanes() const { return sum; }
  [[nodiscard]] OPBRIDGE_SIMD_INLINE T total() const { return reduce_sum(sum); }
};

/// A few floats at a time are added into doubles, so that a long sum does not drift.
template <class V>
struct Sum<V, float> {
  V recent{};
  Vec<double, kLanesOf<V> / 2> low{}, high{};

  OPBRIDGE_SIMD_INLINE void add(V v, long turn) {
    recent += v;
    if (__builtin_expect((turn & 7) != 7, 1)) return;
    *this = settled();
  }
  OPBRIDGE_SIMD_INLINE void merge(const Sum& other) {
    low += other.settled().low;
    high += other.settled().high;
  }
  [[nodiscard]] OPBRIDGE_SIMD_INLINE V lanes() const {
    return detail::join(resize<float>(settled().low), resize<float>(settled().high));
  }
  [[nodiscard]] OPBRIDGE_SIMD_INLINE float total() const {
    return static_cast<float>(reduce_sum(settled().low + settled().high));
  }
  [[nodiscard]] OPBRIDGE_SIMD_INLINE Sum settled() const {
    const auto halves = detail::split(recent);
    return {V{}, low + resize<double>(halves.low), high + resize<double>(halves.high)};
  }
};

/// The same for a sum that stays in registers. Two chains take turns, so that an addition need not
/// wait for the one before.
template <class V>
struct RowSum : Sum<V, float> {
  V other{};

  OPBRIDGE_SIMD_INLINE void add(V v, long turn) {
    const V next = other + v;
    other = this->recent;
    this->recent = next;
    if (__builtin_expect((turn & 15) == 15, 0)) *this = {joined().settled()};
  }
  OPBRIDGE_SIMD_INLINE void merge(const RowSum& part) { Sum<V, float>::merge(part.joined()); }
  [[nodiscard]] OPBRIDGE_SIMD_INLINE float total() const { return joined().total(); }
  [[nodiscard]] OPBRIDGE_SIMD_INLINE Sum<V, float> joined() const {
    return {this->recent + other, this->low, this->high};
  }
};

/// Doubles keep what each addition rounded away.
template <class V>
struct Sum<V, double> {
  V sum{}, lost{};

  OPBRIDGE_SIMD_INLINE void add(V v, long /*turn*/ = 0) {
    const V next = sum + v;
    const V taken = next - sum;
    lost += (sum - (next - taken)) + (v - taken);
    sum = next;
  }
  OPBRIDGE_SIMD_INLINE void merge(const Sum& other) {
    add(other.sum);
    lost += other.lost;
  }
  /// An infinite sum has lost NaN.
  [[nodiscard]] OPBRIDGE_SIMD_INLINE V lanes() const { return lost == lost ? sum + lost : sum; }
  [[nodiscard]] OPBRIDGE_SIMD_INLINE double total() const { return reduce_sum(lanes()); }
};

enum class Fold { kProduct, kMax, kMin };

template <Fold Kind, class V>
struct Folded {
  V value;

  OPBRIDGE_SIMD_INLINE void add(V v, long /*turn*/ = 0) {
    if constexpr (Kind == Fold::kProduct) value *= v;
    if constexpr (Kind == Fold::kMax) value = maximum(v, value);
    if constexpr (Kind == Fold::kMin) value = minimum(v, value);
  }
  OPBRIDGE_SIMD_INLINE void merge(const Folded& other) { add(other.value); }
  [[nodiscard]] OPBRIDGE_SIMD_INLINE V lanes() const { return value; }
  [[nodiscard]] OPBRIDGE_SIMD_INLINE ElementOf<V> total() const {
    if constexpr (Kind == Fold::kMax) return reduce_max(value);
    if constexpr (Kind == Fold::kMin) return reduce_min(value);
    ElementOf<V> product = 1;
    for (int lane = 0; lane < kLanesOf<V>; ++lane) product *= value[lane];
    return product;
  }
};

/// The sums of neighbouring lanes: those of `a`, then those of `b`.
template <int... Lane, class V>
OPBRIDGE_SIMD_INLINE V add_pairs(V a, V b) {
  if constexpr (sizeof...(Lane) < kLanesOf<V>) {
    return add_pairs<Lane..., sizeof...(Lane)>(a, b);
  } else {
    return __builtin_shufflevector(a, b, (2 * Lane)...) +
           __builtin_shufflevector(a, b, (2 * Lane + 1)...);
  }
}

/// Lane `j` is the dot product of `x` and row `j` of `y`. Both are contiguous along `depth`.
/// `ReadsAhead` asks memory for the rows that follow.
template <int N, bool IsWhole, bool ReadsAhead, class T>
[[gnu::noinline]] Vec<T, N> dot_rows(const T* x, const T* y, long row, long depth, long count) {
  Vec<T, N> sums[N] = {};
  const auto step = [&](long k, auto... left) __attribute__((always_inline)) {
    const auto shared = load<N>(x + k, left...);
#pragma GCC unroll 16
    for (int line = 0; ReadsAhead && line < N * N; line += 64 / sizeof(T))
      __builtin_prefetch(y + N * (row + k) + line);
#pragma GCC unroll 16
    for (int j = 0; j < N; ++j) {
      const T* own = y + (IsWhole || j < count ? j : 0) * row;
      sums[j] = simd::fma(shared, load<N>(own + k, left...), sums[j]);
    }
  };
  long k = 0;
  for (; k + N <= depth; k += N) step(k);
  if (k < depth) step(k, depth - k);
#pragma GCC unroll 4
  for (int width = N / 2; width > 0; width /= 2) {
#pragma GCC unroll 8
    for (int j = 0; j < width; ++j) sums[j] = add_pairs(sums[2 * j], sums[2 * j + 1]);
  }
  return sums[0];
}

/// Lane `j` is the sum over `k` of `x[k * x_step] * y[k * y_step + j * lane]`.
template <int N, bool IsContiguous, class T>
[[gnu::noinline]] Vec<T, N> dot_columns(const T* x, long x_step, const T* y, long y_step, long lane,
                                        long depth, long count) {
  constexpr int kChains = 4;
  Vec<T, N> sums[kChains] = {};
  const auto step = [&](long k, Vec<T, N>& sum) __attribute__((always_inline)) {
    const T* own = y + k * y_step;
    sum = simd::fma(broadcast<N>(x + k * x_step),
                    IsContiguous ? load<N>(own, count) : read_strided<N>(own, lane, count), sum);
  };
  long k = 0;
  for (; k + kChains <= depth; k += kChains) {
#pragma GCC unroll 4
    for (int chain = 0; chain < kChains; ++chain) step(k + chain, sums[chain]);
  }
  for (; k < depth; ++k) step(k, sums[0]);
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

/// The same, where `x` too differs from lane to lane.
template <int N, class T>
[[gnu::noinline]] Vec<T, N> dot_lanes(const T* x, long x_step, long x_lane, const T* y, long y_step,
                                      long y_lane, long depth, long count) {
  Vec<T, N> sum{};
  for (long k = 0; k < depth; ++k) {
    sum = simd::fma(read_strided<N>(x + k * x_step, x_lane, count),
                    read_strided<N>(y + k * y_step, y_lane, count), sum);
  }
  return sum;
}

/// What a kernel's threads share.
struct Job {
  OpbridgeValue* arguments;
  OpbridgeContext* context;
  void* partial_results;

  template <class T>
  [[nodiscard]] OPBRIDGE_SIMD_INLINE T* tensor(int position) const {
    return static_cast<T*>(static_cast<DLTensor*>(arguments[position].pointer)->data);
  }

  /// Null on failure.
  template <class V>
  [[nodiscard]] OPBRIDGE_SIMD_INLINE V* scratch(long count) const {
    return static_cast<V*>(context->allocate_workspace(context, (count + 1) * sizeof(V)));
  }

  /// Both give the kernel's status.
  [[gnu::cold, gnu::noinline]] int bad_index(long index, long extent, int status) const {
    char message[160];
    __builtin_snprintf(
        message, sizeof(message),
        "index out of range: %ld is out of bounds for an axis of length %ld. Correct the indices.",
        index, extent);
    context->set_error(context, message);
    return status;
  }
  [[gnu::cold, gnu::noinline]] int divided_by_zero() const {
    context->set_error(context,
                       "ZeroDivisionError: an integer is divided by 0. Correct the divisor.");
    return 1;
  }

  OPBRIDGE_SIMD_INLINE int run_alone(OpbridgeRangeBody body, long items) {
    return items <= 0 ? 0 : body(this, 0, items);
  }

  /// Each of `items` has `size` elements, and a thread is worth waking for `worthwhile` of them.
  OPBRIDGE_SIMD_INLINE int run(OpbridgeRangeBody body, long items, long size, long worthwhile) {
    if (items <= 1 || items * size < 2 * worthwhile) return run_alone(body, items);
    return context->parallel_for(context, items, worthwhile / size, body, this);
  }
};

}  // namespace simd::fused
}  // namespace OPBRIDGE_TARGET
}  // namespace opbridge
