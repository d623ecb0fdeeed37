// Sines, cosines and angles. Include <opbridge/simd.h> instead.
//
// The bounds mean what they do in math.h. Floats are computed as doubles, by Taylor's series.
// Doubles go to the C library, lane by lane.
#pragma once

#include <opbridge/simd/math.h>

namespace opbridge {
inline namespace OPBRIDGE_TARGET {
namespace simd {
namespace detail {

inline constexpr double kPi = 3.141592653589793;

/// sin(x + Quarters * pi / 2), for x below 2^26.
template <int Quarters>
struct ShiftedSine {
  template <class D>
  OPBRIDGE_SIMD_INLINE D operator()(D x) const {
    const D shifted = (x * (1 / kPi) + 0.5 * Quarters) + kRounder<D>;
    const D n = (shifted - kRounder<D>)-0.5 * Quarters;
    // Pi in three parts. The first two have so few bits that their products with n are exact.
    const D r = ((x - n * 0x1.921fb5p1) - n * 0x1.110b46p-25) - n * 0x1.1a62633145c07p-53;
    const D sine = r * polynomial(r * r, 1., -1. / 6, 1. / 120, -1. / 5040, 1. / 362880,
                                  -1. / 39916800, 1. / 6227020800);
    return as<D>(as<Bits<D>>(sine) ^ (as<Bits<D>>(shifted) << 63));
  }
};

template <int Quarters, class V>
OPBRIDGE_SIMD_INLINE V shifted_sine(V x) {
  if constexpr (kIsFloat<V>) {
    if (__builtin_expect(!any(simd::abs(x) >= 0x1p26F), 1))
      return in_doubles(ShiftedSine<Quarters>(), x);
  }
  return each_lane([](double a) { return Quarters == 0 ? __builtin_sin(a) : __builtin_cos(a); }, x);
}

struct Angle {
  template <class D>
  OPBRIDGE_SIMD_INLINE D operator()(D y, D x) const {
    const auto is_steep = simd::abs(y) > simd::abs(x);
    const D small = simd::abs(is_steep ? x : y);
    const D large = simd::abs(is_steep ? y : x);
    const D ratio = small == large ? (large == 0 ? D{} : filled<D>(1)) : small / large;
    // Past the tangent of pi / 8, the angle is measured from the diagonal.
    const auto is_far = ratio > 0.41421356;
    const D t = is_far ? (ratio - 1) / (ratio + 1) : ratio;
    D angle = t * polynomial(t * t, 1., -1. / 3, 1. / 5, -1. / 7, 1. / 9, -1. / 11, 1. / 13,
                             -1. / 15, 1. / 17, -1. / 19);
    angle = is_far ? angle + kPi / 4 : angle;
    angle = is_steep ? kPi / 2 - angle : angle;
    angle = with_sign_of(filled<D>(1), x) < 0 ? kPi - angle : angle;
    return with_sign_of(angle, y);
  }
};

}  // namespace detail

/// Within 1 ulp, however large x is.
template <class V>
OPBRIDGE_SIMD_INLINE V sin(V x) {
  return detail::shifted_sine<0>(x);
}

/// Within 1 ulp, however large x is.
template <class V>
OPBRIDGE_SIMD_INLINE V cos(V x) {
  return detail::shifted_sine<1>(x);
}

/// The angle of the point (x, y), within 1 ulp.
template <class V>
OPBRIDGE_SIMD_INLINE V atan2(V y, V x) {
  if constexpr (detail::kIsFloat<V>) {
    return detail::in_doubles(detail::Angle(), y, x);
  } else {
    return detail::each_lane([](double a, double b) { return __builtin_atan2(a, b); }, y, x);
  }
}

}  // namespace simd
}  // namespace OPBRIDGE_TARGET
}  // namespace opbridge
