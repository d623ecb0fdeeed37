// Copies of an operand as words of bfloat16 or int8 values, in the order of a product's reads.
#pragma once

#include "graph/offload/native/vector/convert.h"
#include "graph/offload/native/vector/pack.h"

namespace opbridge::cpu {
inline namespace OPBRIDGE_TARGET {

/// Each in the low half of a lane.
template <class T>
OPBRIDGE_SIMD_INLINE Words bfloat16_bits(const T* from, std::int64_t count) {
  const Floats values = load_up_to(from, count);
  const auto bits = simd::detail::as<Words>(values);
  if constexpr (sizeof(T) == 2) return bits >> 16;
  return values == values ? (bits + 0x7fffU + (bits >> 16 & 1U)) >> 16 : Words{} + 0x7fc0U;
}

/// Word `word` of `count` neighbouring columns, which lie side by side.
template <class T>
OPBRIDGE_SIMD_INLINE Floats pairs_down(const T* columns, const Slab& slab, std::int64_t word,
                                       std::int64_t count) {
  const T* const first = columns + 2 * word * slab.depth_stride;
  Words pairs = bfloat16_bits(first, count);
  if (2 * word + 1 < slab.depth) pairs |= bfloat16_bits(first + slab.depth_stride, count) << 16;
  return simd::detail::as<Floats>(pairs);
}

/// Turns squares of the slab over. One that is not whole, or not yet of type `To`, is first copied.
template <class To, class From>
void pack_by_squares(const From* data, const Slab& slab, float* to) {
  constexpr std::int64_t kPerWord = 4 / sizeof(To);
  constexpr std::int64_t kDepth = kLanes * kPerWord;
  const std::int64_t stride = (slab.width + kLanes - 1) / kLanes * kLanes;
  alignas(64) To square[kLanes][kDepth];
  alignas(64) float turned[kLanes][kLanes];
  for (std::int64_t i = 0; i < slab.width; i += kLanes) {
    const std::int64_t width = lesser(kLanes, slab.width - i);
    for (std::int64_t k = 0; k < slab.depth; k += kDepth) {
      const std::int64_t depth = lesser(kDepth, slab.depth - k);
      const From* const from = data + i * slab.width_stride + k * slab.depth_stride;
      float* const place = to + k / kPerWord * stride + i;
      const bool is_whole = width == kLanes && depth == kDepth && slab.depth_stride == 1;
      if (is_whole && sizeof(From) == sizeof(To)) {
        transpose_square(from, slab.width_stride, place, stride);
        continue;
      }
      if (!is_whole) __builtin_memset(static_cast<void*>(square), 0, sizeof(square));
      for (std::int64_t j = 0; j < width; ++j) {
        const From* const row = from + j * slab.width_stride;
        if constexpr (sizeof(To) == 1) {
          for (std::int64_t at = 0; at < depth; ++at) square[j][at] = row[at * slab.depth_stride];
        } else if (is_whole) {
          copy_row(row, 1, square[j], kDepth);
        } else {
          copy_row(row, slab.depth_stride, square[j], depth);
        }
      }
      const bool is_last = depth < kDepth;
      transpose_square(square[0], kDepth, is_last ? turned[0] : place, is_last ? kLanes : stride);
      for (std::int64_t word = 0; is_last && word * kPerWord < depth; ++word) {
        simd::store(place + word * stride, simd::load(turned[word]));
      }
    }
  }
}

inline void pack_pair_panel(const Slab& given, float* to) {
  const Slab slab = given;
  with_type(slab.data, [&](const auto* data) {
    if (slab.width_stride != 1) return pack_by_squares<BFloat16>(data, slab, to);
    const std::int64_t stride = (slab.width + kLanes - 1) / kLanes * kLanes;
    for (std::int64_t word = 0; 2 * word < slab.depth; ++word) {
      for (std::int64_t i = 0; i < slab.width; i += kLanes) {
        simd::store(to + word * stride + i, pairs_down(data + i, slab, word, slab.width - i));
      }
    }
  });
}

inline void pack_byte_panel(const Slab& given, float* to) {
  const Slab slab = given;
  pack_by_squares<signed char>(slab.data.as<signed char>(), slab, to);
}

inline void interleave(ConstPointer planes, std::int64_t stride, std::int64_t channels,
                       std::int64_t pixels, float* to) {
  constexpr std::make_integer_sequence<int, kLanes> kEachLane;
  const Slab slab{planes, channels, stride};
  with_type(planes, [&](const auto* data) {
    for (std::int64_t i = 0; i < pixels; i += kLanes) {
      const Floats first = pairs_down(data + i, slab, 0, pixels - i);
      const Floats second = pairs_down(data + i, slab, 1, pixels - i);
      const std::int64_t words = 2 * (pixels - i);
      store_up_to(to + 2 * i, zip<0>(first, second, kEachLane), words);
      if (words > kLanes)
        store_up_to(to + 2 * i + kLanes, zip<kLanes / 2>(first, second, kEachLane), words - kLanes);
    }
  });
}

inline void pack_pair_tiles(const Slab& given, float* to) {
  const Slab slab = given;
  // A few words of a few tiles are made at a time, and then copied as if they were floats.
  constexpr std::int64_t kWords = 8;
  constexpr std::int64_t kWidth = 16 * kTileRows;
  alignas(64) float pairs[kWords][kWidth];
  const std::int64_t words = words_for(slab.depth, Precision::kBFloat16);
  with_type(slab.data, [&](const auto* data) {
    for (std::int64_t first = 0; first < words; first += kWords) {
      const std::int64_t count = lesser(kWords, words - first);
      for (std::int64_t start = 0; start < slab.width; start += kWidth) {
        const std::int64_t width = lesser(kWidth, slab.width - start);
        for (std::int64_t word = 0; word < count; ++word) {
          for (std::int64_t i = 0; i < width; i += kLanes) {
            simd::store(pairs[word] + i,
                        pairs_down(data + start + i, slab, first + word, width - i));
          }
        }
        for (std::int64_t i = 0; i < width; i += kTileRows) {
          float* const tile = to + (start + i) * words + first * kTileRows;
          for (std::int64_t word = 0; word < count; ++word) {
            __builtin_memcpy(tile + word * kTileRows, pairs[word] + i, kTileRows * sizeof(float));
          }
        }
      }
    }
  });
}

}  // namespace OPBRIDGE_TARGET
}  // namespace opbridge::cpu
