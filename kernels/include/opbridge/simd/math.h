// Transcendental functions of float and double vectors. Include <opbridge/simd.h> instead.
//
// Each bound is in units in the last place of the true result, for every input and CPU level.
// NaN, infinities and signed zeros give what the C library gives, and nothing is flushed to zero.
// For double, all but exp and sigmoid call the C library for each lane.
//
// The float polynomials are minimax fits over the stated ranges, weighted for relative error.
#pragma once

#include <opbridge/simd/arithmetic.h>
#include <opbridge/simd/vec.h>
#include <opbridge/simd/x86.h>

namespace opbridge {
inline namespace OPBRIDGE_TARGET {
namespace simd {
namespace detail {

/// The coefficients start with the constant one.
template <class V, class... Rest>
OPBRIDGE_SIMD_INLINE V polynomial([[maybe_unused]] V x, ElementOf<V> first, Rest... rest) {
  if constexpr (sizeof...(Rest) == 0) {
    return filled<V>(first);
  } else {
    return simd::fma(polynomial(x, rest...), x, filled<V>(first));
  }
}

/// Keeps NaN.
template <class V>
OPBRIDGE_SIMD_INLINE V at_most(V x, ElementOf<V> limit) {
  return smaller_or_second(filled<V>(limit), x);
}

/// Adding this rounds a number to an integer, and leaves that in the sum's low bits.
template <class V>
inline constexpr auto kRounder = static_cast<ElementOf<V>>(3ULL << (kFractionBits<V> - 1));

/// 2^n, for an integer n that gives a normal number.
template <class V>
OPBRIDGE_SIMD_INLINE V power_of_two(V n) {
  const auto exponent = as<Bits<V>>(n + kRounder<V>) << kFractionBits<V>;
  return as<V>(exponent + as<Bits<V>>(filled<V>(1)));
}

/// x * 2^n for x near 1 and an integer n, whether the result is subnormal, normal or infinite.
template <class V>
OPBRIDGE_SIMD_INLINE V scale(V x, V n) {
  if constexpr (x86::kAvx512<V>) {
    return x86::scale(x, n);
  } else {
    const V half = (n * ElementOf<V>{0.5} + kRounder<V>)-kRounder<V>;
    return x * power_of_two(half) * power_of_two(n - half);
  }
}

// ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
template <class V>
inline constexpr auto kLn2High =
    static_cast<ElementOf<V>>(kIsFloat<V> ? 0x1.62e4p-1 : 0x1.62e42fefa4p-1);
template <class V>
inline constexpr auto kLn2Low =
    static_cast<ElementOf<V>>(kIsFloat<V> ? 1.4286068203094173e-6 : -1.7239444525614835e-13);

/// exp(x) as 2^exponent * (1 + fraction).
template <class V>
struct Exponential {
  V exponent;
  V fraction;
};

template <class V>
OPBRIDGE_SIMD_INLINE Exponential<V> exponential(V x) {
  const V log2_e = filled<V>(static_cast<ElementOf<V>>(1.4426950408889634));
  const V n = simd::fma(x, log2_e, filled<V>(kRounder<V>)) - kRounder<V>;
  const V r = simd::fma(n, filled<V>(-kLn2Low<V>), simd::fma(n, filled<V>(-kLn2High<V>), x));
  // (exp(r) - 1 - r) / r^2, for |r| <= ln(2) / 2.
  V tail;
  if constexpr (kIsFloat<V>) {
    tail = polynomial(r, 4.9999997e-1F, 1.6666546e-1F, 4.1667435e-2F, 8.366259e-3F, 1.3870646e-3F);
  } else {
    tail = polynomial(r, 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040, 1. / 40320,
                      1. / 362880, 1. / 3628800, 1. / 39916800, 1. / 479001600, 1. / 6227020800);
  }
  return {n, simd::fma(tail, r * r, r)};
}

/// A positive float x as 2^n * (1 + f), with 1 + f between the square roots of 1/2 and 2.
template <class V>
struct Logarithm {
  V n;
  V f;
  /// (log(1 + f) - f) / f^2
  V tail;
};

template <class V>
OPBRIDGE_SIMD_INLINE Logarithm<V> logarithm(V x) {
  constexpr unsigned kRootHalf = 0x3f3504f3U;
  const auto is_subnormal = x < 0x1p-126F;
  const auto offset = as<Bits<V>>(is_subnormal ? x * 0x1p23F : x) - kRootHalf;
  const V biased = convert<float>(as<Vec<int, kLanesOf<V>>>(offset) >> 23);
  const V f = as<V>((offset & 0x7fffffU) + kRootHalf) - 1;
  return {is_subnormal ? biased - 23 : biased, f,
          polynomial(f, -0.5F, 3.333333e-1F, -2.500082e-1F, 2.0001243e-1F, -1.662341e-1F,
                     1.420154e-1F, -1.3159554e-1F, 1.2762491e-1F, -7.636935e-2F)};
}

/// `y`, except where x has no finite logarithm.
template <class V>
OPBRIDGE_SIMD_INLINE V log_or_limit(V x, V y) {
  constexpr float kInfinity = __builtin_inff();
  y = x < kInfinity ? y : x;
  y = x < 0 ? filled<V>(__builtin_nanf("")) : y;
  return x == 0 ? filled<V>(-kInfinity) : y;
}

/// log(x) + extra for a float vector, where `extra` is less than a rounding error of x.
template <class V>
OPBRIDGE_SIMD_INLINE V log_plus(V x, V extra) {
  const auto [n, f, tail] = logarithm(x);
  const V small = simd::fma(tail, f * f, simd::fma(n, filled<V>(kLn2Low<V>), extra));
  return log_or_limit(x, simd::fma(n, filled<V>(kLn2High<V>), f + small));
}

/// The logarithm of a float vector in the base where those of 2 and e are as given.
template <class V>
OPBRIDGE_SIMD_INLINE V log_in_base(V x, double of_two, double of_e) {
  // Each constant is split, so that its first part has an exact product with n or with f's.
  const auto head = [](double c) { return static_cast<float>(static_cast<int>(c * 2048)) / 2048; };
  const auto rest = [&](double c) { return static_cast<float>(c - head(c)); };
  const auto [n, f, tail] = logarithm(x);
  const V f_head = as<V>(as<Bits<V>>(f) & 0xfffff000U);
  const V small = simd::fma(tail, f * f, f - f_head) * static_cast<float>(of_e) +
                  (f_head * rest(of_e) + n * rest(of_two));
  const V whole = n * head(of_two);
  const V sum = whole + f_head * head(of_e);
  const V lost = (whole - sum) + f_head * head(of_e);
  return log_or_limit(x, sum + (lost + small));
}

}  // namespace detail

/// Within 1.5 ulp.
template <class V>
OPBRIDGE_SIMD_INLINE V exp(V x) {
  using namespace detail;
  static_assert(kIsFloating<V>);
  if constexpr (kIsOversized<V>) {
    return join(exp(split(x).low), exp(split(x).high));
  } else {
    // Masked logits are common, and some processors are slow to compute their way to an underflow.
    const auto vanishes = x < filled<V>(kIsFloat<V> ? -104 : -746);
    const Exponential<V> parts = exponential(at_most(vanishes ? V{} : x, kIsFloat<V> ? 89 : 710));
    const V y = scale(parts.fraction + 1, parts.exponent);
    return vanishes ? V{} : y;
  }
}

/// exp(x) - 1, within 2.5 ulp.
template <class V>
OPBRIDGE_SIMD_INLINE V expm1(V x) {
  using namespace detail;
  if constexpr (kIsDouble<V>) {
    return detail::each_lane([](double a) { return __builtin_expm1(a); }, x);
  } else if constexpr (kIsOversized<V>) {
    return join(expm1(split(x).low), expm1(split(x).high));
  } else {
    const Exponential<V> parts = exponential(larger_or_second(filled<V>(-20), at_most(x, 89)));
    // Halved, since 2^128 is no float although results near it are.
    const V power = power_of_two(parts.exponent - 1);
    const V y = simd::fma(power, parts.fraction, power - 0.5F) * 2;
    return simd::abs(x) < 0x1p-25F ? x : y;
  }
}

/// Within 1.5 ulp.
template <class V>
OPBRIDGE_SIMD_INLINE V log(V x) {
  using namespace detail;
  if constexpr (kIsDouble<V>) {
    return detail::each_lane([](double a) { return __builtin_log(a); }, x);
  } else if constexpr (kIsOversized<V>) {
    return join(log(split(x).low), log(split(x).high));
  } else {
    return log_plus(x, V{});
  }
}

/// Within 1.5 ulp, and exact at the powers of 2.
template <class V>
OPBRIDGE_SIMD_INLINE V log2(V x) {
  using namespace detail;
  if constexpr (kIsDouble<V>) {
    return detail::each_lane([](double a) { return __builtin_log2(a); }, x);
  } else if constexpr (kIsOversized<V>) {
    return join(log2(split(x).low), log2(split(x).high));
  } else {
    return log_in_base(x, 1, 1.4426950408889634);
  }
}

/// Within 1.5 ulp for float and 2 for double, and exact at the powers of 10.
template <class V>
OPBRIDGE_SIMD_INLINE V log10(V x) {
  using namespace detail;
  if constexpr (kIsDouble<V>) {
    return detail::each_lane([](double a) { return __builtin_log10(a); }, x);
  } else if constexpr (kIsOversized<V>) {
    return join(log10(split(x).low), log10(split(x).high));
  } else {
    return log_in_base(x, 0.3010299956639812, 0.4342944819032518);
  }
}

/// log(1 + x), within 1.5 ulp.
template <class V>
OPBRIDGE_SIMD_INLINE V log1p(V x) {
  using namespace detail;
  if constexpr (kIsDouble<V>) {
    return detail::each_lane([](double a) { return __builtin_log1p(a); }, x);
  } else if constexpr (kIsOversized<V>) {
    return join(log1p(split(x).low), log1p(split(x).high));
  } else {
    const V sum = x + 1;
    const V lost = x - (sum - 1);
    const V y = log_plus(sum, lost / sum);
    return x == 0 ? x : y;
  }
}

/// Within 3 ulp.
template <class V>
OPBRIDGE_SIMD_INLINE V tanh(V x) {
  using namespace detail;
  if constexpr (kIsDouble<V>) {
    return detail::each_lane([](double a) { return __builtin_tanh(a); }, x);
  } else if constexpr (kIsOversized<V>) {
    return join(tanh(split(x).low), tanh(split(x).high));
  } else {
    const Exponential<V> parts = exponential(at_most(simd::abs(x), 10) * 2);
    const V power = power_of_two(parts.exponent);
    const V grown = simd::fma(power, parts.fraction, power - 1);
    return with_sign_of(grown / (grown + 2), x);
  }
}

/// 1 / (1 + exp(-x)), within 3 ulp.
template <class V>
OPBRIDGE_SIMD_INLINE V sigmoid(V x) {
  using namespace detail;
  if constexpr (kIsOversized<V>) {
    return join(sigmoid(split(x).low), sigmoid(split(x).high));
  } else {
    const V small = simd::exp(-simd::abs(x));
    return (x < 0 ? small : filled<V>(1)) / (small + 1);
  }
}

/// Within 1.5 ulp.
template <class V>
OPBRIDGE_SIMD_INLINE V erf(V x) {
  using namespace detail;
  if constexpr (kIsDouble<V>) {
    return detail::each_lane([](double a) { return __builtin_erf(a); }, x);
  } else if constexpr (kIsOversized<V>) {
    return join(erf(split(x).low), erf(split(x).high));
  } else {
    const V a = at_most(simd::abs(x), 4);
    // erf(a) / a - 1 below 1, and log(1 - erf(a)) from 1 to 4.
    const V excess = polynomial(a * a, 1.2837917e-1F, -3.7612626e-1F, 1.1283579e-1F, -2.6853347e-2F,
                                5.187162e-3F, -7.997853e-4F, 7.806903e-5F);
    const Exponential<V> rest =
        exponential(polynomial(a - 1, -1.8496056F, -2.6389604F, -8.4321296e-1F, -4.1062687e-2F,
                               9.063406e-3F, -1.1629942e-3F));
    const V power = -power_of_two(rest.exponent);
    const V far = simd::fma(power, rest.fraction, power + 1);
    return with_sign_of(a < 1 ? simd::fma(excess, a, a) : far, x);
  }
}

}  // namespace simd
}  // namespace OPBRIDGE_TARGET
}  // namespace opbridge
