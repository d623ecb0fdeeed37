// The functions that device code has beside those of <math.h>. The approximate ones are exact here.
#pragma once

#include <math.h>
#include <opbridge/emulator/runtime.h>
#include <opbridge/emulator/saturated.h>
#include <stdlib.h>

#include <type_traits>

// The C library may have declared these names already, so they are defined as it would.
#define OPBRIDGE_MATH(name, T, value) \
  extern "C" inline T name(T x) noexcept { return value; }
OPBRIDGE_MATH(rsqrt, double, 1 / sqrt(x))
OPBRIDGE_MATH(rsqrtf, float, 1 / sqrt(double{x}))
OPBRIDGE_MATH(rcbrt, double, 1 / cbrt(x))
OPBRIDGE_MATH(rcbrtf, float, 1 / cbrt(double{x}))
OPBRIDGE_MATH(normcdf, double, erfc(-x* M_SQRT1_2) / 2)
OPBRIDGE_MATH(normcdff, float, normcdf(x))
OPBRIDGE_MATH(__expf, float, expf(x))
OPBRIDGE_MATH(__exp10f, float, exp10f(x))
OPBRIDGE_MATH(__logf, float, logf(x))
OPBRIDGE_MATH(__log2f, float, log2f(x))
OPBRIDGE_MATH(__log10f, float, log10f(x))
OPBRIDGE_MATH(__sinf, float, sinf(x))
OPBRIDGE_MATH(__cosf, float, cosf(x))
OPBRIDGE_MATH(__tanf, float, tanf(x))
OPBRIDGE_MATH(__tanhf, float, tanhf(x))
OPBRIDGE_MATH(__saturatef, float, fminf(fmaxf(x, 0), 1))
OPBRIDGE_MATH(__frcp_rn, float, 1 / x)
OPBRIDGE_MATH(__drcp_rn, double, 1 / x)
OPBRIDGE_MATH(__fsqrt_rn, float, sqrt(x))
OPBRIDGE_MATH(__dsqrt_rn, double, sqrt(x))
OPBRIDGE_MATH(__frsqrt_rn, float, rsqrtf(x))
#undef OPBRIDGE_MATH

extern "C" inline float __powf(float x, float y) noexcept { return exp2f(y * log2f(x)); }
extern "C" inline void __sincosf(float x, float* sine, float* cosine) noexcept {
  *sine = sinf(x);
  *cosine = cosf(x);
}
inline float exp10(float x) { return exp10f(x); }
inline float rsqrt(float x) { return rsqrtf(x); }
inline float rcbrt(float x) { return rcbrtf(x); }
inline float normcdf(float x) { return normcdff(x); }
inline float fdividef(float x, float y) { return x / y; }
/// A device multiplies by the reciprocal, which is flushed to 0 if it is subnormal.
inline float __fdividef(float x, float y) {
  return fabsf(y) > 0x1p126F ? x * copysignf(0, y) : x / y;
}

#define OPBRIDGE_ARITHMETIC(letter, T)                    \
  inline T __##letter##add_rn(T a, T b) { return a + b; } \
  inline T __##letter##sub_rn(T a, T b) { return a - b; } \
  inline T __##letter##mul_rn(T a, T b) { return a * b; } \
  inline T __##letter##div_rn(T a, T b) { return a / b; }
OPBRIDGE_ARITHMETIC(f, float)
OPBRIDGE_ARITHMETIC(d, double)
#undef OPBRIDGE_ARITHMETIC
inline float __fmaf_rn(float a, float b, float c) { return fma(a, b, c); }
inline double __fma_rn(double a, double b, double c) { return fma(a, b, c); }

#define OPBRIDGE_EXTREMES(A, B)                                                  \
  inline auto min(A a, B b) { return opbridge::emulator::extreme<false>(a, b); } \
  inline auto max(A a, B b) { return opbridge::emulator::extreme<true>(a, b); }
#define OPBRIDGE_MIXED_EXTREMES(A, B) \
  OPBRIDGE_EXTREMES(A, A) OPBRIDGE_EXTREMES(A, B) OPBRIDGE_EXTREMES(B, A) OPBRIDGE_EXTREMES(B, B)

namespace opbridge::emulator {

template <bool IsMax, class A, class B, class T = std::common_type_t<A, B>>
T extreme(A a, B b) {
  if constexpr (std::is_floating_point_v<T>) {
    return IsMax ? fmax(T(a), T(b)) : fmin(T(a), T(b));
  } else {
    return (T(a) < T(b)) == IsMax ? T(b) : T(a);
  }
}

}  // namespace opbridge::emulator

OPBRIDGE_MIXED_EXTREMES(int, unsigned)
OPBRIDGE_MIXED_EXTREMES(long, unsigned long)
OPBRIDGE_MIXED_EXTREMES(long long, unsigned long long)
OPBRIDGE_MIXED_EXTREMES(float, double)
#undef OPBRIDGE_MIXED_EXTREMES
#undef OPBRIDGE_EXTREMES
inline unsigned umin(unsigned a, unsigned b) { return min(a, b); }
inline unsigned umax(unsigned a, unsigned b) { return max(a, b); }
inline long long llmin(long long a, long long b) { return min(a, b); }
inline long long llmax(long long a, long long b) { return max(a, b); }

#define OPBRIDGE_CONVERSIONS(Real, name, Whole)            \
  inline Whole __##Real##2##name##_rn(Real x) {            \
    return opbridge::emulator::saturated<Whole>(rint(x));  \
  }                                                        \
  inline Whole __##Real##2##name##_rz(Real x) {            \
    return opbridge::emulator::saturated<Whole>(trunc(x)); \
  }                                                        \
  inline Whole __##Real##2##name##_rd(Real x) {            \
    return opbridge::emulator::saturated<Whole>(floor(x)); \
  }                                                        \
  inline Whole __##Real##2##name##_ru(Real x) {            \
    return opbridge::emulator::saturated<Whole>(ceil(x));  \
  }                                                        \
  inline Real __##name##2##Real##_rn(Whole x) { return Real(x); }
#define OPBRIDGE_ALL_CONVERSIONS(Real)       \
  OPBRIDGE_CONVERSIONS(Real, int, int)       \
  OPBRIDGE_CONVERSIONS(Real, uint, unsigned) \
  OPBRIDGE_CONVERSIONS(Real, ll, long long)  \
  OPBRIDGE_CONVERSIONS(Real, ull, unsigned long long)
OPBRIDGE_ALL_CONVERSIONS(float)
OPBRIDGE_ALL_CONVERSIONS(double)
#undef OPBRIDGE_ALL_CONVERSIONS
#undef OPBRIDGE_CONVERSIONS
inline float __double2float_rn(double x) { return float(x); }

inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clz(int x) { return x == 0 ? 32 : __builtin_clz(x); }
inline int __clzll(long long x) { return x == 0 ? 64 : __builtin_clzll(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline int __mulhi(int a, int b) { return 1LL * a * b >> 32; }
inline unsigned __umulhi(unsigned a, unsigned b) { return 1ULL * a * b >> 32; }
inline long long __mul64hi(long long a, long long b) { return __int128{a} * b >> 64; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}

inline int __mul24(int a, int b) { return (a << 8 >> 8) * (b << 8 >> 8); }
inline unsigned __umul24(unsigned a, unsigned b) { return (a & 0xffffff) * (b & 0xffffff); }
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned by) {
  return (uint64_t{high} << 32 | low) << (by & 31) >> 32;
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned by) {
  return (uint64_t{high} << 32 | low) >> (by & 31);
}

#define OPBRIDGE_DOT(T, Byte)                                                \
  inline T __dp4a(T a, T b, T sum) {                                         \
    for (int at = 0; at < 32; at += 8) sum += Byte(a >> at) * Byte(b >> at); \
    return sum;                                                              \
  }
OPBRIDGE_DOT(int, int8_t)
OPBRIDGE_DOT(unsigned, uint8_t)
#undef OPBRIDGE_DOT

inline unsigned __brev(unsigned x) {
  unsigned reversed = 0;
  for (int bit = 0; bit < 32; ++bit) reversed |= (x >> bit & 1) << (31 - bit);
  return reversed;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  unsigned picked = 0;
  for (int at = 0; at < 4; ++at) picked |= (bytes >> 8 * (selector >> 4 * at & 7) & 0xff) << 8 * at;
  return picked;
}

// Loads and stores with hints for the caches.
#define OPBRIDGE_LOAD(name) \
  template <class T>        \
  T name(const T* from) {   \
    return *from;           \
  }
#define OPBRIDGE_STORE(name)                        \
  template <class T>                                \
  void name(T* to, std::type_identity_t<T> value) { \
    *to = value;                                    \
  }
OPBRIDGE_LOAD(__ldg)
OPBRIDGE_LOAD(__ldca)
OPBRIDGE_LOAD(__ldcg)
OPBRIDGE_LOAD(__ldcs)
OPBRIDGE_LOAD(__ldlu)
OPBRIDGE_STORE(__stwb)
OPBRIDGE_STORE(__stcg)
OPBRIDGE_STORE(__stcs)
OPBRIDGE_STORE(__stwt)
#undef OPBRIDGE_LOAD
#undef OPBRIDGE_STORE

[[noreturn]] inline void __trap() { opbridge::emulator::fault("calls __trap"); }
inline void __nanosleep(unsigned /*nanoseconds*/) {}
inline void __builtin_assume(bool holds) {
  if (!holds) opbridge::emulator::fault("gives __builtin_assume something that is false");
}
