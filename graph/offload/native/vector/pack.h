// Copies of a float32 operand in the order in which a product reads it.
#pragma once

#include <utility>

#include "graph/offload/native/vector/epilogue.h"

namespace opbridge::cpu {
inline namespace OPBRIDGE_TARGET {

/// Interleaves the lanes of `a` and `b`, from lane `First` on.
template <int First, int... Lane>
OPBRIDGE_SIMD_INLINE Floats zip(Floats a, Floats b, std::integer_sequence<int, Lane...>) {
  return __builtin_shufflevector(a, b, (First + Lane / 2 + Lane % 2 * kLanes)...);
}

/// Of words, whatever they hold.
template <class T>
OPBRIDGE_SIMD_INLINE void transpose_square(const T* from, std::int64_t from_stride, float* to,
                                           std::int64_t to_stride) {
  constexpr std::make_integer_sequence<int, kLanes> kEachLane;
  Floats rows[kLanes];
  OPBRIDGE_UNROLL for (int i = 0; i < kLanes; ++i) {
    __builtin_memcpy(&rows[i], from + i * from_stride, sizeof(Floats));
  }
  OPBRIDGE_UNROLL for (int round = 0; round < __builtin_ctz(kLanes); ++round) {
    Floats zipped[kLanes];
    OPBRIDGE_UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      zipped[2 * i] = zip<0>(rows[i], rows[i + kLanes / 2], kEachLane);
      zipped[2 * i + 1] = zip<kLanes / 2>(rows[i], rows[i + kLanes / 2], kEachLane);
    }
    OPBRIDGE_UNROLL for (int i = 0; i < kLanes; ++i) rows[i] = zipped[i];
  }
  OPBRIDGE_UNROLL for (int i = 0; i < kLanes; ++i) simd::store(to + i * to_stride, rows[i]);
}

inline void pack_panel(const Slab& given, float* to) {
  const Slab slab = given;
  const std::int64_t stride = (slab.width + kLanes - 1) / kLanes * kLanes;
  if (slab.width_stride == 1) {
    for (std::int64_t k = 0; k < slab.depth; ++k) {
      const float* from = slab.data.as() + k * slab.depth_stride;
      for (std::int64_t i = 0; i < slab.width; i += kLanes) {
        simd::store(to + k * stride + i, load_up_to(from + i, slab.width - i));
      }
    }
    return;
  }
  for (std::int64_t i = 0; i < slab.width; i += kLanes) {
    const float* from = slab.data.as() + i * slab.width_stride;
    const std::int64_t width = lesser(kLanes, slab.width - i);
    std::int64_t k = 0;
    if (slab.depth_stride == 1 && width == kLanes) {
      for (; k + kLanes <= slab.depth; k += kLanes) {
        transpose_square(from + k, slab.width_stride, to + k * stride + i, stride);
      }
    }
    for (; k < slab.depth; ++k) {
      float* row = to + k * stride + i;
      simd::store(row, Floats{});
      for (std::int64_t j = 0; j < width; ++j) {
        row[j] = from[j * slab.width_stride + k * slab.depth_stride];
      }
    }
  }
}

inline void pack_tiles(const Slab& given, float* to) {
  const Slab slab = given;
  // A few rows of the source at a time, so that each of its cache lines is fetched once.
  constexpr std::int64_t kRowsAtOnce = 8;
  for (std::int64_t first = 0; first < slab.depth; first += kRowsAtOnce) {
    const std::int64_t end = lesser(first + kRowsAtOnce, slab.depth);
    for (std::int64_t i = 0; i < slab.width; i += kTileRows) {
      for (std::int64_t k = first; k < end; ++k) {
        const float* from = slab.data.as() + k * slab.depth_stride + i;
        float* row = to + i * slab.depth + k * kTileRows;
        if (i + kTileRows <= slab.width) {
          __builtin_memcpy(row, from, kTileRows * sizeof(float));
        } else {
          OPBRIDGE_UNROLL for (int j = 0; j < kTileRows; ++j) {
            if (i + j < slab.width) row[j] = from[j];
          }
        }
      }
    }
  }
}

}  // namespace OPBRIDGE_TARGET
}  // namespace opbridge::cpu
