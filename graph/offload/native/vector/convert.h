// Rows of numbers, copied into another precision.
#pragma once

#include "graph/offload/native/vector/epilogue.h"

namespace opbridge::cpu {
inline namespace OPBRIDGE_TARGET {

/// Calls `visit` with a plain pointer to float32 or bfloat16 values.
template <class Void, class Visit>
OPBRIDGE_SIMD_INLINE void with_type(TypedPointer<Void> pointer, const Visit& visit) {
  if (pointer.is_float()) {
    visit(pointer.as());
  } else {
    visit(pointer.template as<BFloat16>());
  }
}

template <class From, class To>
OPBRIDGE_SIMD_INLINE void copy_row(const From* from, std::int64_t step, To* to,
                                   std::int64_t count) {
  std::int64_t i = 0;
  if (step == 1) {
    for (; i + kLanes <= count; i += kLanes) {
      if constexpr (sizeof(From) == sizeof(To)) {
        __builtin_memcpy(to + i, from + i, kLanes * sizeof(To));
      } else {
        simd::store(to + i, simd::load(from + i));
      }
    }
    if (i < count) simd::store(to + i, simd::load(from + i, count - i), count - i);
    return;
  }
  for (; i < count; ++i) to[i] = from[i * step];
}

inline void copy_rows(const RowCopy& given) {
  const RowCopy copy = given;
  with_type(copy.from, [&](const auto* from) {
    with_type(copy.to, [&](auto* to) {
      for (std::int64_t row = 0; row < copy.rows; ++row) {
        auto* const start = to + row * copy.to_stride;
        copy_row(from + row * copy.from_stride, copy.from_step, start, copy.columns);
        OPBRIDGE_UNROLL for (int i = 0; i < 3; ++i) {
          if (i < copy.zeros) start[copy.columns + i] = 0;
        }
      }
    });
  });
}

/// The 256 steps cover the row's range, stretched to include zero, which then stays exact.
inline Quantization choose_steps(const float* row, std::int64_t count) {
  using simd::detail::larger_or_second, simd::detail::smaller_or_second;
  constexpr int kAtOnce = 4;
  Floats lows[kAtOnce]{};
  Floats highs[kAtOnce]{};
  Floats zeros[kAtOnce]{};  // NaN once a value is not finite.
  const auto take = [&](int chain, Floats x) __attribute__((always_inline)) {
    lows[chain] = smaller_or_second(x, lows[chain]);
    highs[chain] = larger_or_second(x, highs[chain]);
    zeros[chain] = simd::fma(x, Floats{}, zeros[chain]);
  };
  std::int64_t i = 0;
  for (; i + kAtOnce * kLanes <= count; i += kAtOnce * kLanes) {
    OPBRIDGE_UNROLL for (int j = 0; j < kAtOnce; ++j) take(j, simd::load(row + i + j * kLanes));
  }
  for (; i < count; i += kLanes) take(0, load_up_to(row + i, count - i));
  OPBRIDGE_UNROLL for (int j = 1; j < kAtOnce; ++j) {
    lows[0] = smaller_or_second(lows[j], lows[0]);
    highs[0] = larger_or_second(highs[j], highs[0]);
    zeros[0] += zeros[j];
  }
  const float low = simd::reduce_min(lows[0]);
  const float range = simd::reduce_max(highs[0] + zeros[0]) - low;
  if (range == 0) return {};
  if (!(range > 0x1p-60F && range < 0x1p60F)) return {__builtin_nanf("")};
  return {range / 255, simd::round(simd::splat(-low * 255 / range))[0]};
}

inline Quantization quantize(const float* row, std::int64_t count, float* to) {
  using Bytes = simd::Vec<unsigned char, kLanes>;
  const Quantization steps = choose_steps(row, count);
  const float inverse = steps.step > 0 ? 1 / steps.step : 0;
  // From 2^23 on, the last bits of a float are its value as an integer. The steps and the zero are
  // both rounded, so a value at either end can fall just outside the bytes.
  constexpr float kInteger = 0x1.8p23F;
  const auto bytes_of = [&](Floats x) __attribute__((always_inline)) {
    const Floats shifted = clamp(x * inverse + (kInteger + steps.zero), kInteger, kInteger + 255);
    return __builtin_convertvector(simd::detail::as<Words>(shifted), Bytes);
  };
  auto* const start = reinterpret_cast<char*>(to);
  std::int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const Bytes bytes = bytes_of(simd::load(row + i));
    __builtin_memcpy(start + i, &bytes, kLanes);
  }
  if (i < count) {
    const Bytes bytes = bytes_of(simd::load(row + i, count - i));
    __builtin_memcpy(start + i, &bytes, 4 * words_for(count - i, Precision::kInt8));
  }
  return steps;
}

}  // namespace OPBRIDGE_TARGET
}  // namespace opbridge::cpu
