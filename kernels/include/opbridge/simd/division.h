// Division that rounds towards zero, and what it leaves over. Include <opbridge/simd.h> instead.
#pragma once

#include <opbridge/simd/arithmetic.h>

namespace opbridge {
inline namespace OPBRIDGE_TARGET {
namespace simd {
namespace detail {

/// With 1 for the two divisors that can trap.
template <class V>
OPBRIDGE_SIMD_INLINE V safe_divisor(V b) {
  return (b == 0) | (b == -1) ? filled<V>(1) : b;
}

/// Exact if the operands came from floats and their quotient is below 2^28.
struct LeftOver {
  template <class D>
  OPBRIDGE_SIMD_INLINE D operator()(D a, D b) const {
    return with_sign_of(simd::abs(a - simd::trunc(a / b) * b), a);
  }
};

}  // namespace detail

/// Of integers, as C's `/`. It wraps, and a divisor of 0 gives `a`.
template <class V>
OPBRIDGE_SIMD_INLINE V quotient(V a, V b) {
  static_assert(!detail::kIsFloating<V>);
  return (b == -1 ? -a : a) / detail::safe_divisor(b);
}

/// Exact, with the sign of `a`. An integer divisor of 0 gives 0.
template <class V>
OPBRIDGE_SIMD_INLINE V fmod(V a, V b) {
  using namespace detail;
  if constexpr (!kIsFloating<V>) {
    return a % safe_divisor(b);
  } else {
    if constexpr (kIsFloat<V>) {
      const V size = simd::abs(b);
      const auto is_hard = (simd::abs(a) > size * 0x1p27F) | (size > 0x1p100F);
      if (__builtin_expect(!any(is_hard), 1)) return in_doubles(LeftOver(), a, b);
    }
    return each_lane([](double x, double y) { return __builtin_fmod(x, y); }, a, b);
  }
}

}  // namespace simd
}  // namespace OPBRIDGE_TARGET
}  // namespace opbridge
