// What CUDA's two 16-bit floats have in common. Each operation rounds once, to nearest even.
#pragma once

#include <cuda_runtime.h>
#include <math.h>
#include <opbridge/emulator/saturated.h>
#include <opbridge/half.h>

#include <type_traits>

namespace opbridge::emulator {

/// An inexact result is given an odd last bit, so that rounding it again errs no further.
inline float round_to_odd(double exact) {
  float near = static_cast<float>(exact);
  if (near == exact || exact != exact) return near;
  if (fabs(near) > fabs(exact)) near = nextafterf(near, 0);
  return __builtin_bit_cast(float, __builtin_bit_cast(unsigned, near) | 1);
}

template <class Narrow>
[[gnu::no_sanitize("thread"), gnu::noinline]] Narrow add_to(Narrow* address, Narrow value) {
  before_accumulating(address, sizeof(Narrow));
  const Narrow old = *address;
  *address = old + value;
  return old;
}

}  // namespace opbridge::emulator

#define OPBRIDGE_NARROW_OPERATOR(T, symbol)                                                \
  inline T operator symbol(T a, T b) { return double{a} symbol double{b}; }                \
  inline T##2 operator symbol(T##2 a, T##2 b) { return {a.x symbol b.x, a.y symbol b.y}; } \
  inline T& operator symbol## = (T & a, T b) { return a = a symbol b; }                    \
  inline T##2 & operator symbol## = (T##2 & a, T##2 b) { return a = a symbol b; }

#define OPBRIDGE_NARROW_COMPARISON(T, name, symbol)                          \
  inline bool operator symbol(T a, T b) { return float{a} symbol float{b}; } \
  inline bool name(T a, T b) { return !isunordered(float{a}, float{b}) && a symbol b; }

#define OPBRIDGE_NARROW_UNARY(T, name, paired_name, value) \
  inline T name(T narrow) {                                \
    const double x = narrow;                               \
    return value;                                          \
  }                                                        \
  inline T##2 paired_name(T##2 a) { return {name(a.x), name(a.y)}; }

#define OPBRIDGE_NARROW_BINARY(T, name, value) \
  inline T name(T a, T b) { return value; }    \
  inline T##2 name##2(T##2 a, T##2 b) { return {name(a.x, b.x), name(a.y, b.y)}; }

/// Defines `T`, `T2` and their functions. `word` is how those spell the type, and `Format` is the
/// kit's type with the same bits.
#define OPBRIDGE_NARROW_FLOAT(T, word, Format)                                                   \
  struct T {                                                                                     \
    static constexpr bool kIsNarrow = true;                                                      \
    unsigned short __x;                                                                          \
    T() = default;                                                                               \
    template <class Number, class = std::enable_if_t<std::is_arithmetic_v<Number>>>              \
    T(Number value)                                                                              \
        : __x(value != value ? 0x7fff : Format(opbridge::emulator::round_to_odd(value)).bits) {} \
    template <class Whole, class = std::enable_if_t<std::is_integral_v<Whole>>>                  \
    operator Whole() const {                                                                     \
      const float x = *this;                                                                     \
      return std::is_same_v<Whole, bool> ? x != 0                                                \
                                         : opbridge::emulator::saturated<Whole>(truncf(x));      \
    }                                                                                            \
    operator float() const { return __builtin_bit_cast(Format, __x); }                           \
  };                                                                                             \
  struct alignas(4) T##2 {                                                                       \
    static constexpr bool kIsNarrow = true;                                                      \
    T x, y;                                                                                      \
  };                                                                                             \
  inline T __float2##word(float x) { return x; }                                                 \
  inline T __float2##word##_rn(float x) { return x; }                                            \
  inline T __double2##word(double x) { return x; }                                               \
  inline T __int2##word##_rn(int x) { return x; }                                                \
  inline int __##word##2int_rz(T x) { return x; }                                                \
  inline int __##word##2int_rn(T x) { return opbridge::emulator::saturated<int>(rintf(x)); }     \
  inline float __##word##2float(T x) { return x; }                                               \
  inline T __ushort_as_##word(unsigned short x) { return __builtin_bit_cast(T, x); }             \
  inline T __short_as_##word(short x) { return __builtin_bit_cast(T, x); }                       \
  inline unsigned short __##word##_as_ushort(T x) { return x.__x; }                              \
  inline short __##word##_as_short(T x) { return x.__x; }                                        \
  inline T##2 make_##word##2(T x, T y) { return {x, y}; }                                        \
  inline T##2 __halves2##word##2(T x, T y) { return {x, y}; }                                    \
  inline T##2 __##word##2##word##2(T x) { return {x, x}; }                                       \
  inline T##2 __float2##word##2_rn(float x) { return {x, x}; }                                   \
  inline T##2 __floats2##word##2_rn(float x, float y) { return {x, y}; }                         \
  inline T##2 __float22##word##2_rn(float2 a) { return {a.x, a.y}; }                             \
  inline float2 __##word##22float2(T##2 a) { return {a.x, a.y}; }                                \
  inline T __low2##word(T##2 a) { return a.x; }                                                  \
  inline T __high2##word(T##2 a) { return a.y; }                                                 \
  inline float __low2float(T##2 a) { return a.x; }                                               \
  inline float __high2float(T##2 a) { return a.y; }                                              \
  inline T##2 __lowhigh2highlow(T##2 a) { return {a.y, a.x}; }                                   \
  OPBRIDGE_NARROW_OPERATOR(T, +)                                                                 \
  OPBRIDGE_NARROW_OPERATOR(T, -)                                                                 \
  OPBRIDGE_NARROW_OPERATOR(T, *)                                                                 \
  OPBRIDGE_NARROW_OPERATOR(T, /)                                                                 \
  OPBRIDGE_NARROW_COMPARISON(T, __heq, ==)                                                       \
  OPBRIDGE_NARROW_COMPARISON(T, __hne, !=)                                                       \
  OPBRIDGE_NARROW_COMPARISON(T, __hlt, <)                                                        \
  OPBRIDGE_NARROW_COMPARISON(T, __hle, <=)                                                       \
  OPBRIDGE_NARROW_COMPARISON(T, __hgt, >)                                                        \
  OPBRIDGE_NARROW_COMPARISON(T, __hge, >=)                                                       \
  OPBRIDGE_NARROW_BINARY(T, __hadd, a + b)                                                       \
  OPBRIDGE_NARROW_BINARY(T, __hsub, a - b)                                                       \
  OPBRIDGE_NARROW_BINARY(T, __hmul, (a * b))                                                     \
  OPBRIDGE_NARROW_BINARY(T, __hmax, fmaxf(a, b))                                                 \
  OPBRIDGE_NARROW_BINARY(T, __hmin, fminf(a, b))                                                 \
  OPBRIDGE_NARROW_UNARY(T, __hneg, __hneg2, -x)                                                  \
  OPBRIDGE_NARROW_UNARY(T, __habs, __habs2, fabs(x))                                             \
  OPBRIDGE_NARROW_UNARY(T, hsqrt, h2sqrt, sqrt(x))                                               \
  OPBRIDGE_NARROW_UNARY(T, hrsqrt, h2rsqrt, 1 / sqrt(x))                                         \
  OPBRIDGE_NARROW_UNARY(T, hrcp, h2rcp, 1 / x)                                                   \
  OPBRIDGE_NARROW_UNARY(T, hexp, h2exp, exp(x))                                                  \
  OPBRIDGE_NARROW_UNARY(T, hexp2, h2exp2, exp2(x))                                               \
  OPBRIDGE_NARROW_UNARY(T, hlog, h2log, log(x))                                                  \
  OPBRIDGE_NARROW_UNARY(T, hlog2, h2log2, log2(x))                                               \
  OPBRIDGE_NARROW_UNARY(T, hsin, h2sin, sin(x))                                                  \
  OPBRIDGE_NARROW_UNARY(T, hcos, h2cos, cos(x))                                                  \
  OPBRIDGE_NARROW_UNARY(T, htanh, h2tanh, tanh(x))                                               \
  OPBRIDGE_NARROW_UNARY(T, hfloor, h2floor, floor(x))                                            \
  OPBRIDGE_NARROW_UNARY(T, hceil, h2ceil, ceil(x))                                               \
  OPBRIDGE_NARROW_UNARY(T, htrunc, h2trunc, trunc(x))                                            \
  OPBRIDGE_NARROW_UNARY(T, hrint, h2rint, rint(x))                                               \
  inline T operator-(T a) { return __hneg(a); }                                                  \
  inline T##2 operator-(T##2 a) { return __hneg2(a); }                                           \
  inline bool operator==(T##2 a, T##2 b) { return a.x == b.x && a.y == b.y; }                    \
  inline bool operator!=(T##2 a, T##2 b) { return a.x != b.x && a.y != b.y; }                    \
  inline T __hdiv(T a, T b) { return a / b; }                                                    \
  inline T##2 __h2div(T##2 a, T##2 b) { return a / b; }                                          \
  inline T __hfma(T a, T b, T c) { return double{a} * double{b} + double{c}; }                   \
  inline T##2 __hfma2(T##2 a, T##2 b, T##2 c) {                                                  \
    return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)};                                       \
  }                                                                                              \
  inline bool __hisnan(T x) { return isnan(float{x}); }                                          \
  inline int __hisinf(T x) { return isinf(float{x}) ? (float{x} < 0 ? -1 : 1) : 0; }             \
  inline T atomicAdd(T* address, T value) { return opbridge::emulator::add_to(address, value); } \
  inline T##2 atomicAdd(T##2 * address, T##2 value) {                                            \
    return opbridge::emulator::add_to(address, value);                                           \
  }
