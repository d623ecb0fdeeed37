// Exact and correctly rounded operations, and reductions. Include <opbridge/simd.h> instead.
#pragma once

#include <opbridge/simd/vec.h>
#include <opbridge/simd/x86.h>

namespace opbridge {
inline namespace OPBRIDGE_TARGET {
namespace simd {
namespace detail {

template <class V>
inline constexpr int kFractionBits = kIsFloat<V> ? 23 : 52;

template <class V>
OPBRIDGE_SIMD_INLINE Bits<V> sign_bit(V x) {
  return as<Bits<V>>(x) & as<Bits<V>>(-V{});
}

/// `magnitude` must have a clear sign bit.
template <class V>
OPBRIDGE_SIMD_INLINE V with_sign_of(V magnitude, V sign) {
  return as<V>(as<Bits<V>>(magnitude) | sign_bit(sign));
}

/// `b` if either is NaN.
template <class V>
OPBRIDGE_SIMD_INLINE V larger_or_second(V a, V b) {
  if constexpr (x86::kSse<V> && kIsFloating<V>) {
    return x86::max(a, b);
  } else {
    return a > b ? a : b;
  }
}

/// `b` if either is NaN.
template <class V>
OPBRIDGE_SIMD_INLINE V smaller_or_second(V a, V b) {
  if constexpr (x86::kSse<V> && kIsFloating<V>) {
    return x86::min(a, b);
  } else {
    return a < b ? a : b;
  }
}

}  // namespace detail

template <class V>
OPBRIDGE_SIMD_INLINE V abs(V x) {
  using namespace detail;
  if constexpr (kIsFloating<V>) {
    return as<V>(as<Bits<V>>(x) & ~as<Bits<V>>(-V{}));
  } else if constexpr (kIsOversized<V>) {
    return join(abs(split(x).low), abs(split(x).high));
  } else {
    return x < 0 ? -x : x;
  }
}

/// NaN if either is. A loop runs faster with its running result as `b`.
template <class V>
OPBRIDGE_SIMD_INLINE V maximum(V a, V b) {
  using namespace detail;
  if constexpr (kIsOversized<V>) {
    return join(maximum(split(a).low, split(b).low), maximum(split(a).high, split(b).high));
  } else {
    return a == a ? larger_or_second(a, b) : a;
  }
}

/// NaN if either is.
template <class V>
OPBRIDGE_SIMD_INLINE V minimum(V a, V b) {
  using namespace detail;
  if constexpr (kIsOversized<V>) {
    return join(minimum(split(a).low, split(b).low), minimum(split(a).high, split(b).high));
  } else {
    return a == a ? smaller_or_second(a, b) : a;
  }
}

/// a * b + c. Rounded once from level 3 up; below that the product may be rounded too.
template <class V>
OPBRIDGE_SIMD_INLINE V fma(V a, V b, V c) {
  using namespace detail;
  if constexpr (kIsOversized<V>) {
    return join(fma(split(a).low, split(b).low, split(c).low),
                fma(split(a).high, split(b).high, split(c).high));
  } else if constexpr (x86::kAvx2<V> && kIsFloating<V>) {
    return x86::fma(a, b, c);
  } else if constexpr (OPBRIDGE_SIMD_BYTES > 16 && kIsFloating<V>) {
    for (int i = 0; i < kLanesOf<V>; ++i) {
      c[i] = kIsFloat<V> ? __builtin_fmaf(a[i], b[i], c[i]) : __builtin_fma(a[i], b[i], c[i]);
    }
    return c;
  } else {
    return a * b + c;
  }
}

template <class V>
OPBRIDGE_SIMD_INLINE V sqrt(V x) {
  using namespace detail;
  static_assert(kIsFloating<V>);
  if constexpr (kIsOversized<V>) {
    return join(sqrt(split(x).low), sqrt(split(x).high));
  } else if constexpr (x86::kSse<V>) {
    return x86::sqrt(x);
  } else {
    for (int i = 0; i < kLanesOf<V>; ++i) {
      x[i] = kIsFloat<V> ? __builtin_sqrtf(x[i]) : __builtin_sqrt(x[i]);
    }
    return x;
  }
}

namespace detail {

/// Numbered as x86 numbers them.
enum class Rounding : unsigned char { kNearest, kDown, kUp, kTowardsZero };

template <Rounding Mode, class V>
OPBRIDGE_SIMD_INLINE V to_integer(V x) {
  static_assert(kIsFloating<V>);
  if constexpr (kIsOversized<V>) {
    return join(to_integer<Mode>(split(x).low), to_integer<Mode>(split(x).high));
  } else if constexpr (x86::kAvx2<V>) {
    return x86::round<static_cast<int>(Mode)>(x);
  } else {
    // From here up there are only integers, so adding it rounds a fraction away.
    constexpr auto kWhole = static_cast<ElementOf<V>>(1ULL << kFractionBits<V>);
    const V magnitude = simd::abs(x);
    V y = magnitude < kWhole ? (magnitude + kWhole) - kWhole : magnitude;
    const V nearest = with_sign_of(y, x);
    if constexpr (Mode == Rounding::kDown) y = nearest > x ? nearest - 1 : y;
    if constexpr (Mode == Rounding::kUp) y = nearest < x ? nearest + 1 : y;
    if constexpr (Mode == Rounding::kTowardsZero) y = y > magnitude ? y - 1 : y;
    return with_sign_of(simd::abs(y), x);
  }
}

}  // namespace detail

template <class V>
OPBRIDGE_SIMD_INLINE V floor(V x) {
  return detail::to_integer<detail::Rounding::kDown>(x);
}

template <class V>
OPBRIDGE_SIMD_INLINE V ceil(V x) {
  return detail::to_integer<detail::Rounding::kUp>(x);
}

template <class V>
OPBRIDGE_SIMD_INLINE V trunc(V x) {
  return detail::to_integer<detail::Rounding::kTowardsZero>(x);
}

/// To the nearest integer, and ties to the even one, as torch.round does.
template <class V>
OPBRIDGE_SIMD_INLINE V round(V x) {
  return detail::to_integer<detail::Rounding::kNearest>(x);
}

/// Adds the lanes pairwise, in an order that depends only on their number.
template <class V>
OPBRIDGE_SIMD_INLINE ElementOf<V> reduce_sum(V v) {
  if constexpr (kLanesOf<V> == 1) {
    return v[0];
  } else {
    return reduce_sum(detail::split(v).low + detail::split(v).high);
  }
}

/// NaN if any lane is.
template <class V>
OPBRIDGE_SIMD_INLINE ElementOf<V> reduce_max(V v) {
  if constexpr (kLanesOf<V> == 1) {
    return v[0];
  } else {
    return reduce_max(maximum(detail::split(v).low, detail::split(v).high));
  }
}

/// NaN if any lane is.
template <class V>
OPBRIDGE_SIMD_INLINE ElementOf<V> reduce_min(V v) {
  if constexpr (kLanesOf<V> == 1) {
    return v[0];
  } else {
    return reduce_min(minimum(detail::split(v).low, detail::split(v).high));
  }
}

}  // namespace simd
}  // namespace OPBRIDGE_TARGET
}  // namespace opbridge
