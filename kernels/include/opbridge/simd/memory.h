// Loads and stores, whole and partial, at any address. Include <opbridge/simd.h> instead.
#pragma once

#include <opbridge/half.h>
#include <opbridge/simd/vec.h>
#include <opbridge/simd/x86.h>

namespace opbridge {
inline namespace OPBRIDGE_TARGET {
namespace simd {
namespace detail {

/// Converts between T as it lies in memory and the vector that computes on it.
template <class T, int N>
struct Codec {
  using Stored = Vec<T, N>;
  OPBRIDGE_SIMD_INLINE static Stored decode(Stored v) { return v; }
  OPBRIDGE_SIMD_INLINE static Stored encode(Stored v) { return v; }
};

template <int N>
struct Codec<BFloat16, N> {
  using Stored = Vec<unsigned short, N>;
  using Floats = Vec<float, N>;
  using Words = Vec<unsigned, N>;

  OPBRIDGE_SIMD_INLINE static Floats decode(Stored v) {
    if constexpr (x86::kAvx2<Floats> && N >= 8) {
      return as<Floats>(x86::zero_extend<N>(v) << 16);
    } else {
      return as<Floats>(convert<unsigned>(v) << 16);
    }
  }

  OPBRIDGE_SIMD_INLINE static Stored encode(Floats v) {
    const auto bits = as<Words>(v);
    const Words rounded = (bits + 0x7fffU + (bits >> 16 & 1U)) >> 16;
    return convert<unsigned short>(v == v ? rounded : filled<Words>(0x7fc0U));
  }
};

// Without F16C this does what the scalar Half does, with each branch as a selection.
template <int N>
struct Codec<Half, N> {
  using Stored = Vec<unsigned short, N>;
  using Floats = Vec<float, N>;
  using Ints = Vec<int, N>;
  static constexpr bool kHasInstruction = x86::kAvx2<Floats> && N >= 8;

  OPBRIDGE_SIMD_INLINE static Floats decode(Stored v) {
    if constexpr (kHasInstruction) {
      return x86::from_half<N>(v);
    } else {
      const auto bits = convert<unsigned>(v);
      const auto magnitude = as<Ints>(bits & 0x7fffU);
      Ints wide = (magnitude << 13) + 0x38000000;
      wide = magnitude >= 0x7c00 ? wide | 0x7f800000 : wide;
      wide = magnitude < 0x400 ? as<Ints>(convert<float>(magnitude) * 0x1p-24F) : wide;
      return as<Floats>(wide | as<Ints>((bits & 0x8000U) << 16));
    }
  }

  OPBRIDGE_SIMD_INLINE static Stored encode(Floats v) {
    if constexpr (kHasInstruction) {
      return x86::to_half<N>(v);
    } else {
      const Ints magnitude = as<Ints>(v) & 0x7fffffff;
      const Ints subnormal = as<Ints>(as<Floats>(magnitude) + 0.5F) - 0x3f000000;
      const Ints rebiased = magnitude - 0x38000000;
      Ints narrow = (rebiased + 0xfff + (magnitude >> 13 & 1)) >> 13;
      narrow = magnitude < 0x38800000 ? subnormal : narrow;
      narrow = magnitude >= 0x47800000 ? filled<Ints>(0x7c00) : narrow;
      narrow = magnitude > 0x7f800000 ? filled<Ints>(0x7e00) : narrow;
      return convert<unsigned short>(narrow | (as<Ints>(v) >> 16 & 0x8000));
    }
  }
};

template <class V>
inline constexpr bool kHasMaskedAccess =
    x86::kAvx512<V> || (x86::kAvx2<V> && sizeof(ElementOf<V>) >= 4);

template <class V>
OPBRIDGE_SIMD_INLINE V read_first(const void* from, Count count) {
  const auto bytes = count * static_cast<Count>(sizeof(ElementOf<V>));
  if constexpr (kHasMaskedAccess<V>) {
    return x86::load_masked<V>(from, bytes);
  } else {
    V v{};
    if (count > 0) __builtin_memcpy(&v, from, bytes);
    return v;
  }
}

template <class V>
OPBRIDGE_SIMD_INLINE void write_first(void* to, V v, Count count) {
  const auto bytes = count * static_cast<Count>(sizeof(ElementOf<V>));
  if constexpr (kHasMaskedAccess<V>) {
    x86::store_masked(to, v, bytes);
  } else {
    if (count > 0) __builtin_memcpy(to, &v, bytes);
  }
}

template <class T, class V>
OPBRIDGE_SIMD_INLINE auto encode(V v) {
  static_assert(__is_same(Wide<T>, ElementOf<V>), "convert the vector to the memory's type first");
  if constexpr (kIsOversized<V> && !__is_same(Wide<T>, T)) {
    return join(encode<T>(split(v).low), encode<T>(split(v).high));
  } else {
    return Codec<T, kLanesOf<V>>::encode(v);
  }
}

}  // namespace detail

/// N values, or a whole register. Half and BFloat16 arrive as float.
template <int N = 0, class T>
OPBRIDGE_SIMD_INLINE auto load(const T* from) {
  using Codec = detail::Codec<T, detail::kLanesOr<T, N>>;
  typename Codec::Stored v;
  __builtin_memcpy(&v, from, sizeof(v));
  return Codec::decode(v);
}

/// Reads only `count` values, where 0 <= count <= lanes. The other lanes are zero.
template <int N = 0, class T>
OPBRIDGE_SIMD_INLINE auto load(const T* from, detail::Count count) {
  using Codec = detail::Codec<T, detail::kLanesOr<T, N>>;
  return Codec::decode(detail::read_first<typename Codec::Stored>(from, count));
}

/// The same, with `fill` in the other lanes.
template <int N = 0, class T>
OPBRIDGE_SIMD_INLINE auto load(const T* from, detail::Count count, Wide<T> fill) {
  return keep_first(load<N>(from, count), count, fill);
}

/// Floats are rounded to nearest even on their way to Half or BFloat16.
template <class T, class V>
OPBRIDGE_SIMD_INLINE void store(T* to, V v) {
  const auto stored = detail::encode<T>(v);
  __builtin_memcpy(static_cast<void*>(to), &stored, sizeof(stored));
}

/// Writes only `count` values, where 0 <= count <= lanes.
template <class T, class V>
OPBRIDGE_SIMD_INLINE void store(T* to, V v, detail::Count count) {
  detail::write_first(to, detail::encode<T>(v), count);
}

}  // namespace simd
}  // namespace OPBRIDGE_TARGET
}  // namespace opbridge
