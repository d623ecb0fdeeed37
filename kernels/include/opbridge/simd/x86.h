// The x86-64 instructions that vector extensions cannot express. Not for direct use.
//
// They are inline assembly because one statement then serves every width and both compilers, whose
// builtins differ in name and change between releases. Those that touch no memory are pure, so
// they may still be hoisted, merged or dropped.
#pragma once

#include <opbridge/simd/vec.h>

namespace opbridge {
inline namespace OPBRIDGE_TARGET {
namespace simd::detail::x86 {

#if defined(__x86_64__)

/// What an instruction that serves every element type gives. GCC 12 merges functions that differ
/// only in the type of an asm's result, and would then compare one's integers as the other's
/// floats.
template <class V>
using Raw = Vec<unsigned char, sizeof(V)>;
inline constexpr int kRegisterBytes = OPBRIDGE_SIMD_BYTES;
#else
inline constexpr int kRegisterBytes = 0;
#endif

/// Whether V fills a register, and the target has the instructions of that name.
template <class V>
inline constexpr bool kSse = sizeof(V) >= 16 && sizeof(V) <= kRegisterBytes;
template <class V>
inline constexpr bool kAvx2 = kSse<V> && kRegisterBytes >= 32;
template <class V>
inline constexpr bool kAvx512 = kSse<V> && kRegisterBytes == 64;

// Callers test the constants above, so other processors need no definitions.
// clang-format off
template <class V> V sqrt(V x);
/// `b` if either is NaN.
template <class V> V max(V a, V b);
template <class V> V min(V a, V b);
template <class V> V fma(V a, V b, V c);
/// `Mode` is 0 for nearest even, 1 for down, 2 for up and 3 for towards zero.
template <int Mode, class V> V round(V x);
/// x * 2^n, with one rounding even if the result is subnormal.
template <class V> V scale(V x, V n);
template <int N> Vec<float, N> from_half(Vec<unsigned short, N> bits);
template <int N> Vec<unsigned short, N> to_half(Vec<float, N> x);
template <int N> Vec<unsigned, N> zero_extend(Vec<unsigned short, N> x);
/// Touch only the first `bytes` bytes. Without AVX-512 that must be a multiple of 4.
template <class V> V load_masked(const void* from, Count bytes);
template <class V> void store_masked(void* to, V v, Count bytes);
// clang-format on

#if defined(__x86_64__)

#if defined(__AVX__)
#define OPBRIDGE_VEX "v"
#else
#define OPBRIDGE_VEX
#endif

// Runs the float or the double form of an instruction, whichever suits V.
#define OPBRIDGE_FLOATING_ASM(name, ...) \
  if constexpr (kIsFloat<V>) {           \
    __asm__(name "ps " __VA_ARGS__);     \
  } else {                               \
    __asm__(name "pd " __VA_ARGS__);     \
  }

template <class V>
OPBRIDGE_SIMD_INLINE V sqrt(V x) {
  V y;
  OPBRIDGE_FLOATING_ASM(OPBRIDGE_VEX "sqrt", "%1, %0" : "=v"(y) : "v"(x))
  return y;
}

// GCC 12 turns `a > b ? a : b` into a comparison and a blend, which take several times as long.
#if defined(__AVX__)
#define OPBRIDGE_TWO_OPERANDS "%2, %1, %0" : "=v"(y) : "v"(a), "v"(b)
#else
#define OPBRIDGE_TWO_OPERANDS "%2, %0" : "=x"(y) : "0"(a), "x"(b)
#endif

template <class V>
OPBRIDGE_SIMD_INLINE V max(V a, V b) {
  V y;
  OPBRIDGE_FLOATING_ASM(OPBRIDGE_VEX "max", OPBRIDGE_TWO_OPERANDS)
  return y;
}

template <class V>
OPBRIDGE_SIMD_INLINE V min(V a, V b) {
  V y;
  OPBRIDGE_FLOATING_ASM(OPBRIDGE_VEX "min", OPBRIDGE_TWO_OPERANDS)
  return y;
}

#if OPBRIDGE_SIMD_BYTES >= 32

// Builtins, so that the compiler may choose which operand to overwrite.
template <class V>
OPBRIDGE_SIMD_INLINE V fma(V a, V b, V c) {
#if __has_builtin(__builtin_elementwise_fma)
  return __builtin_elementwise_fma(a, b, c);
#else
  if constexpr (sizeof(V) == 32 && kIsFloat<V>) return __builtin_ia32_vfmaddps256(a, b, c);
  if constexpr (sizeof(V) == 32 && kIsDouble<V>) return __builtin_ia32_vfmaddpd256(a, b, c);
#if OPBRIDGE_SIMD_BYTES == 64
  constexpr int kCurrentRounding = 4;
  if constexpr (sizeof(V) == 64 && kIsFloat<V>) {
    return __builtin_ia32_vfmaddps512_mask(a, b, c, 0xffff, kCurrentRounding);
  }
  if constexpr (sizeof(V) == 64 && kIsDouble<V>) {
    return __builtin_ia32_vfmaddpd512_mask(a, b, c, 0xff, kCurrentRounding);
  }
#endif
  OPBRIDGE_FLOATING_ASM("vfmadd231", "%2, %1, %0" : "+v"(c) : "v"(a), "v"(b))
  return c;
#endif
}

template <int Mode, class V>
OPBRIDGE_SIMD_INLINE V round(V x) {
  constexpr int kQuietly = Mode | 8;
  V y;
#if OPBRIDGE_SIMD_BYTES == 64
  OPBRIDGE_FLOATING_ASM("vrndscale", "%2, %1, %0" : "=v"(y) : "v"(x), "n"(kQuietly))
#else
  OPBRIDGE_FLOATING_ASM("vround", "%2, %1, %0" : "=x"(y) : "x"(x), "n"(kQuietly))
#endif
  return y;
}

template <int N>
OPBRIDGE_SIMD_INLINE Vec<float, N> from_half(Vec<unsigned short, N> bits) {
  Vec<float, N> x;
  __asm__("vcvtph2ps %1, %0" : "=v"(x) : "v"(bits));
  return x;
}

template <int N>
OPBRIDGE_SIMD_INLINE Vec<unsigned short, N> to_half(Vec<float, N> x) {
  Vec<unsigned short, N> bits;
  __asm__("vcvtps2ph $0, %1, %0" : "=v"(bits) : "v"(x));
  return bits;
}

// GCC 12 spends four instructions on the same conversion.
template <int N>
OPBRIDGE_SIMD_INLINE Vec<unsigned, N> zero_extend(Vec<unsigned short, N> x) {
  Vec<unsigned, N> y;
  __asm__("vpmovzxwd %1, %0" : "=v"(y) : "v"(x));
  return y;
}

#if OPBRIDGE_SIMD_BYTES == 64

template <class V>
OPBRIDGE_SIMD_INLINE V scale(V x, V n) {
  V y;
  OPBRIDGE_FLOATING_ASM("vscalef", "%2, %1, %0" : "=v"(y) : "v"(x), "v"(n))
  return y;
}

OPBRIDGE_SIMD_INLINE unsigned long long first_bits(Count count) {
  return count < 64 ? (1ULL << count) - 1 : ~0ULL;
}

template <class V>
OPBRIDGE_SIMD_INLINE V load_masked(const void* from, Count bytes) {
  Raw<V> v;
  __asm__ volatile("vmovdqu8 (%1), %0%{%2%}%{z%}"
                   : "=v"(v)
                   : "r"(from), "Yk"(first_bits(bytes))
                   : "memory");
  return as<V>(v);
}

template <class V>
OPBRIDGE_SIMD_INLINE void store_masked(void* to, V v, Count bytes) {
  __asm__("vmovdqu8 %1, (%0)%{%2%}" : : "r"(to), "v"(v), "Yk"(first_bits(bytes)) : "memory");
}

#else

template <class V>
OPBRIDGE_SIMD_INLINE V load_masked(const void* from, Count bytes) {
  const auto mask = first_lanes<Vec<int, sizeof(V) / 4> >(bytes / 4);
  Raw<V> v;
  __asm__ volatile("vpmaskmovd (%1), %2, %0" : "=x"(v) : "r"(from), "x"(mask) : "memory");
  return as<V>(v);
}

template <class V>
OPBRIDGE_SIMD_INLINE void store_masked(void* to, V v, Count bytes) {
  const auto mask = first_lanes<Vec<int, sizeof(V) / 4> >(bytes / 4);
  __asm__("vpmaskmovd %1, %2, (%0)" : : "r"(to), "x"(v), "x"(mask) : "memory");
}

#endif
#endif

#undef OPBRIDGE_FLOATING_ASM
#undef OPBRIDGE_TWO_OPERANDS
#undef OPBRIDGE_VEX
#endif

}  // namespace simd::detail::x86
}  // namespace OPBRIDGE_TARGET
}  // namespace opbridge
