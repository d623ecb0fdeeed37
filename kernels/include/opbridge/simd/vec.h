// The vector type, and how to make and reshape one. Include <opbridge/simd.h> instead.
#pragma once

#include <opbridge/half.h>
#include <opbridge/target.h>

#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__
#error "opbridge/simd.h relies on IEEE rounding, NaN and infinity. Build without -ffast-math."
#endif

// A vector may be wider than the target's registers. Such a type never crosses a binary interface.
#pragma GCC diagnostic ignored "-Wpsabi"

#define OPBRIDGE_SIMD_INLINE [[gnu::always_inline]] inline

#if defined(__AVX512VL__) && defined(__AVX512BW__) && defined(__AVX512DQ__) && defined(__FMA__)
#define OPBRIDGE_SIMD_BYTES 64
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define OPBRIDGE_SIMD_BYTES 32
#else
#define OPBRIDGE_SIMD_BYTES 16
#endif

namespace opbridge {
inline namespace OPBRIDGE_TARGET {
namespace simd {

/// How many values of T one register holds. Half and BFloat16 count as the floats they load as.
template <class T>
inline constexpr int kLanes = OPBRIDGE_SIMD_BYTES / sizeof(Wide<T>);

namespace detail {

template <class T, int N>
struct Vector {
  static_assert(N > 0 && (N & (N - 1)) == 0, "the lane count must be a power of two");
  using Type [[gnu::vector_size(N * sizeof(T))]] = T;
};

template <class T>
T copy_of(T value);

}  // namespace detail

/// N lanes of a float, double or integer type. Operators, `?:` and `[]` work lane by lane.
template <class T, int N = kLanes<T>>
using Vec = typename detail::Vector<T, N>::Type;

template <class V>
using ElementOf = decltype(detail::copy_of(V{}[0]));

template <class V>
inline constexpr int kLanesOf = sizeof(V) / sizeof(ElementOf<V>);

namespace detail {

using Count = __INT64_TYPE__;

template <class V>
inline constexpr bool kIsFloat = __is_same(ElementOf<V>, float);
template <class V>
inline constexpr bool kIsDouble = __is_same(ElementOf<V>, double);
template <class V>
inline constexpr bool kIsFloating = kIsFloat<V> || kIsDouble<V>;

/// Compilers run comparisons on such a vector one lane at a time, so functions split it first.
template <class V>
inline constexpr bool kIsOversized = sizeof(V) > OPBRIDGE_SIMD_BYTES;

/// A lane count where 0 stands for T's native one.
template <class T, int N>
inline constexpr int kLanesOr = N == 0 ? kLanes<T> : N;

template <int Bytes>
struct Unsigned {
  using Type = __UINT32_TYPE__;
};
template <>
struct Unsigned<8> {
  using Type = __UINT64_TYPE__;
};

/// The bit patterns of a float or double vector.
template <class V>
using Bits = Vec<typename Unsigned<sizeof(ElementOf<V>)>::Type, kLanesOf<V>>;

template <class To, class From>
OPBRIDGE_SIMD_INLINE To as(From from) {
  return __builtin_bit_cast(To, from);
}

template <class V>
struct Halves {
  Vec<ElementOf<V>, kLanesOf<V> / 2> low, high;
};

/// `Lane` counts up through one half, by recursion. A shuffle stays in registers where it can.
template <int... Lane, class V>
OPBRIDGE_SIMD_INLINE Halves<V> split(V v) {
  constexpr int kHalf = kLanesOf<V> / 2;
  if constexpr (kIsOversized<V> || kHalf == 1) {
    return as<Halves<V>>(v);
  } else if constexpr (sizeof...(Lane) < kHalf) {
    return split<Lane..., sizeof...(Lane)>(v);
  } else {
    return {__builtin_shufflevector(v, v, Lane...),
            __builtin_shufflevector(v, v, (kHalf + Lane)...)};
  }
}

template <class V>
OPBRIDGE_SIMD_INLINE auto join(V low, V high) {
  using Whole = Vec<ElementOf<V>, 2 * kLanesOf<V>>;
  return as<Whole>(Halves<Whole>{low, high});
}

template <class V>
OPBRIDGE_SIMD_INLINE V filled(ElementOf<V> value) {
  // Adding to zero would lose the sign of -0.
  return value - V{};
}

template <class V>
struct LaneNumbers {
  constexpr LaneNumbers() {
    for (int i = 0; i < kLanesOf<V>; ++i) values[i] = static_cast<ElementOf<V>>(i);
  }
  ElementOf<V> values[kLanesOf<V>] = {};
};

/// Like a comparison's result: all ones in the lanes before `count`, which is within [0, lanes].
template <class V>
OPBRIDGE_SIMD_INLINE auto first_lanes(Count count) {
  constexpr LaneNumbers<V> kNumbers;
  return as<V>(kNumbers) < filled<V>(static_cast<ElementOf<V>>(count));
}

/// Whether a comparison held in any lane.
template <class Mask>
OPBRIDGE_SIMD_INLINE bool any(Mask mask) {
  if constexpr (kLanesOf<Mask> == 1) {
    return mask[0] != 0;
  } else {
    return any(split(mask).low | split(mask).high);
  }
}

/// Computes a function of floats on as many doubles at a time as a register holds.
template <class Function, class V, class... Rest>
OPBRIDGE_SIMD_INLINE V in_doubles(Function function, V x, Rest... rest) {
  using Doubles = Vec<double, kLanesOf<V>>;
  if constexpr (kIsOversized<Doubles>) {
    return join(in_doubles(function, split(x).low, split(rest).low...),
                in_doubles(function, split(x).high, split(rest).high...));
  } else {
    return __builtin_convertvector(
        function(__builtin_convertvector(x, Doubles), __builtin_convertvector(rest, Doubles)...),
        V);
  }
}

/// For the C library's functions, which take one double at a time.
template <class Function, class V, class... Rest>
[[gnu::noinline]] V each_lane(Function function, V x, Rest... rest) {
  for (int i = 0; i < kLanesOf<V>; ++i)
    x[i] = static_cast<ElementOf<V>>(function(x[i], rest[i]...));
  return x;
}

}  // namespace detail

/// `value` in each of N lanes, or of a whole register.
template <int N = 0, class T>
OPBRIDGE_SIMD_INLINE auto splat(T value) {
  return detail::filled<Vec<Wide<T>, detail::kLanesOr<T, N>>>(value);
}

/// Casts each lane to T, as `static_cast` would.
template <class T, class V>
OPBRIDGE_SIMD_INLINE Vec<T, kLanesOf<V>> convert(V v) {
  return __builtin_convertvector(v, Vec<T, kLanesOf<V>>);
}

/// `v` in the first `count` lanes and `fill` in the rest. Needs 0 <= count <= lanes.
template <class V>
OPBRIDGE_SIMD_INLINE V keep_first(V v, detail::Count count, ElementOf<V> fill = 0) {
  if constexpr (detail::kIsOversized<V>) {
    const auto halves = detail::split(v);
    const detail::Count low = count < kLanesOf<V> / 2 ? count : kLanesOf<V> / 2;
    return detail::join(keep_first(halves.low, low, fill),
                        keep_first(halves.high, count - low, fill));
  } else {
    return detail::first_lanes<V>(count) ? v : detail::filled<V>(fill);
  }
}

}  // namespace simd
}  // namespace OPBRIDGE_TARGET
}  // namespace opbridge
