// The two 16-bit float formats. They are for storage: arithmetic goes through float.
// Includes no standard header, so that generated code compiles quickly.
#pragma once

#include <opbridge/target.h>

namespace opbridge {
inline namespace OPBRIDGE_TARGET {
namespace detail {

template <class To, class From>
OPBRIDGE_HOST_DEVICE inline To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof(to));
  return to;
}

}  // namespace detail

/// bfloat16. Conversion from float rounds to nearest even and keeps NaN.
struct BFloat16 {
  unsigned short bits;

  BFloat16() = default;
  OPBRIDGE_HOST_DEVICE BFloat16(float value) {
#if OPBRIDGE_GPU_ARCH >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const auto wide = detail::bit_cast<unsigned>(value);
    const bool is_nan = (wide & 0x7fffffffU) > 0x7f800000U;
    bits =
        static_cast<unsigned short>(is_nan ? 0x7fc0U : (wide + 0x7fffU + (wide >> 16 & 1)) >> 16);
#endif
  }
  OPBRIDGE_HOST_DEVICE operator float() const {
    return detail::bit_cast<float>(static_cast<unsigned>(bits) << 16);
  }
};

/// IEEE binary16. Conversion from float rounds to nearest even and keeps NaN.
struct Half {
  unsigned short bits;

  Half() = default;
  OPBRIDGE_HOST_DEVICE Half(float value) {
#if OPBRIDGE_GPU_ARCH
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const auto wide = detail::bit_cast<unsigned>(value);
    const unsigned magnitude = wide & 0x7fffffffU;
    unsigned narrow = 0;
    if (magnitude >= 0x47800000U) {
      narrow = magnitude > 0x7f800000U ? 0x7e00U : 0x7c00U;
    } else if (magnitude < 0x38800000U) {
      // Floats in [0.5, 1) are spaced as subnormal halves are, so the addition does the rounding.
      narrow = detail::bit_cast<unsigned>(detail::bit_cast<float>(magnitude) + 0.5F) - 0x3f000000U;
    } else {
      narrow = (magnitude - 0x38000000U + 0xfffU + (magnitude >> 13 & 1)) >> 13;
    }
    bits = static_cast<unsigned short>(narrow | (wide >> 16 & 0x8000U));
#endif
  }
  OPBRIDGE_HOST_DEVICE operator float() const {
#if OPBRIDGE_GPU_ARCH
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
#else
    const unsigned magnitude = bits & 0x7fffU;
    unsigned wide = (magnitude << 13) + 0x38000000U;
    if (magnitude >= 0x7c00U) wide |= 0x7f800000U;
    if (magnitude < 0x400U) {
      wide = detail::bit_cast<unsigned>(static_cast<float>(magnitude) * 0x1p-24F);
    }
    return detail::bit_cast<float>(wide | (bits & 0x8000U) << 16);
#endif
  }
};

namespace detail {

template <class T>
struct Widen {
  using Type = T;
};
template <>
struct Widen<Half> {
  using Type = float;
};
template <>
struct Widen<BFloat16> {
  using Type = float;
};

}  // namespace detail

/// The type to compute in: float for the 16-bit formats, otherwise T itself.
template <class T>
using Wide = typename detail::Widen<T>::Type;

}  // namespace OPBRIDGE_TARGET
}  // namespace opbridge
