// CUDA's vector types, with the alignments that a device gives them.
#pragma once

// NOLINTBEGIN(readability-identifier-naming): these are CUDA's names.
#define OPBRIDGE_VECTORS(name, T)                                               \
  struct name##1 { T x; };                                                      \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                            \
  struct name##3 { T x, y, z; };                                                \
  struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
  constexpr name##1 make_##name##1(T x) { return {x}; }                         \
  constexpr name##2 make_##name##2(T x, T y) { return {x, y}; }                 \
  constexpr name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }         \
  constexpr name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }

OPBRIDGE_VECTORS(char, signed char)
OPBRIDGE_VECTORS(uchar, unsigned char)
OPBRIDGE_VECTORS(short, short)
OPBRIDGE_VECTORS(ushort, unsigned short)
OPBRIDGE_VECTORS(int, int)
OPBRIDGE_VECTORS(uint, unsigned)
OPBRIDGE_VECTORS(long, long)
OPBRIDGE_VECTORS(ulong, unsigned long)
OPBRIDGE_VECTORS(longlong, long long)
OPBRIDGE_VECTORS(ulonglong, unsigned long long)
OPBRIDGE_VECTORS(float, float)
OPBRIDGE_VECTORS(double, double)
#undef OPBRIDGE_VECTORS

struct dim3 {
  unsigned x, y, z;

  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  constexpr dim3(uint3 sizes) : dim3(sizes.x, sizes.y, sizes.z) {}
  constexpr operator uint3() const { return {x, y, z}; }
};
// NOLINTEND(readability-identifier-naming)
