// Powers with any exponent. Include <opbridge/simd.h> instead.
#pragma once

#include <opbridge/simd/math.h>

namespace opbridge {
inline namespace OPBRIDGE_TARGET {
namespace simd {
namespace detail {

/// x^y, for an x that came from a float with no sign.
struct PositivePower {
  template <class D>
  OPBRIDGE_SIMD_INLINE D operator()(D x, D y) const {
    // x is 2^n * m, with m between the square roots of 1/2 and 2.
    constexpr unsigned long kRootHalf = 0x3fe6a09e667f3bcdUL;
    const Bits<D> offset = as<Bits<D>>(x) + (0x3ff0000000000000UL - kRootHalf);
    const D n = as<D>((offset >> 52) | as<Bits<D>>(filled<D>(0x1p52))) - (0x1p52 + 1023);
    const D m = as<D>((offset & 0xfffffffffffffUL) + kRootHalf);
    const D s = (m - 1) / (m + 1);
    D log = n * 0.6931471805599453 +
            s * polynomial(s * s, 2., 2. / 3, 2. / 5, 2. / 7, 2. / 9, 2. / 11, 2. / 13);
    log = x < __builtin_inf() ? log : x;
    log = x == 0 ? filled<D>(-__builtin_inf()) : log;
    return simd::exp(log * y);
  }
};

template <class T>
OPBRIDGE_SIMD_INLINE T integer_power(T base, T exponent) {
  if (exponent < 0) return base == 1 || base == -1 ? (exponent % 2 == 0 ? 1 : base) : 0;
  unsigned long result = 1;
  for (auto factor = static_cast<unsigned long>(base); exponent != 0;
       exponent /= 2, factor *= factor) {
    if (exponent % 2 != 0) result *= factor;
  }
  return static_cast<T>(result);
}

}  // namespace detail

/// Within 1 ulp, with the C library's special cases. Doubles go to that library, lane by lane.
/// Integers wrap, and a negative power of one is rounded towards zero.
template <class V>
OPBRIDGE_SIMD_INLINE V pow(V x, V y) {
  using namespace detail;
  if constexpr (kIsDouble<V>) {
    return each_lane([](double a, double b) { return __builtin_pow(a, b); }, x, y);
  } else if constexpr (!kIsFloat<V>) {
    return each_lane([](auto a, auto b) { return integer_power(a, b); }, x, y);
  } else if constexpr (kIsOversized<V>) {
    return join(pow(split(x).low, split(y).low), pow(split(x).high, split(y).high));
  } else {
    const V size = simd::abs(x);
    const auto is_whole = simd::trunc(y) == y;
    const auto is_odd = is_whole & (simd::trunc(y * 0.5F) * 2 != y);
    V power = in_doubles(PositivePower(), size, y);
    power = (y == 0) | (x == 1) | ((size == 1) & is_whole) ? filled<V>(1) : power;
    power = is_odd ? with_sign_of(power, x) : power;
    return (x < 0) & (size < __builtin_inff()) & ~is_whole ? filled<V>(__builtin_nanf("")) : power;
  }
}

}  // namespace simd
}  // namespace OPBRIDGE_TARGET
}  // namespace opbridge
