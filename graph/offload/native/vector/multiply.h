// Products of float32 factors.
#pragma once

#include "graph/offload/native/vector/tile.h"

namespace opbridge::cpu {
inline namespace OPBRIDGE_TARGET {

struct FloatTerms {
  using Sum = Floats;
  static constexpr int kParts = 1;

  OPBRIDGE_SIMD_INLINE static Floats left(const float* a, int /*part*/) { return simd::splat(*a); }
  OPBRIDGE_SIMD_INLINE static Floats right(const float* b, int /*part*/) { return simd::load(b); }
  OPBRIDGE_SIMD_INLINE static Floats add(Floats a, Floats b, Floats sum) {
    return simd::fma(a, b, sum);
  }

  template <int Rows, int Vectors>
  OPBRIDGE_SIMD_INLINE static void store(const Tile& tile, Floats (&sums)[Rows][Vectors]) {
    store_tile(tile, sums);
  }
};

inline void multiply(const PanelProduct& p) {
  const TileFunction* functions = tile_functions<FloatTerms>(p.columns);
  const bool is_ragged = p.columns % kLanes != 0;
  alignas(64) float spare[kTileRows * kPanelWidth];
  Epilogue epilogue = p.epilogue;
  for_each_tile(p, [&](Tile& tile, std::int64_t row, std::int64_t rows) {
    const Patch patch{p.c.as() + row * p.c_stride, rows, p.columns, p.c_stride};
    if (epilogue.residual)
      epilogue.residual = p.epilogue.residual.as() + row * epilogue.residual_stride;
    if (is_ragged) {
      tile.c = spare;
      tile.c_stride = kPanelWidth;
      functions[rows - 1](p, tile);
      finish(patch, spare, kPanelWidth, epilogue);
    } else {
      tile.c = patch.data;
      tile.c_stride = p.c_stride;
      tile.epilogue = epilogue;
      functions[rows - 1](p, tile);
      if (is_curved(epilogue.activation)) apply_curve(patch, epilogue.activation);
    }
  });
}

inline void finish_in_place(const PanelProduct& p) {
  finish({p.c.as(), p.rows, p.columns, p.c_stride}, p.c.as(), p.c_stride, p.epilogue);
}

inline constexpr int kDotColumns = 4;

/// Up to kDotColumns columns of `Rows` rows. Where there are fewer, the last is summed repeatedly.
template <int Rows>
void dot_tile(const PanelProduct& p, std::int64_t row, std::int64_t column) {
  const std::int64_t columns = lesser(kDotColumns, p.columns - column);
  const float* a = p.a + row * p.a_stride;
  const float* b[kDotColumns];
  Floats sums[Rows][kDotColumns];
  OPBRIDGE_UNROLL for (int j = 0; j < kDotColumns; ++j) {
    b[j] = p.b + (column + lesser(j, columns - 1)) * p.b_stride;
    OPBRIDGE_UNROLL for (int r = 0; r < Rows; ++r) sums[r][j] = Floats{};
  }
  const auto add_terms = [&](std::int64_t i, auto... count) __attribute__((always_inline)) {
    Floats values[Rows];
    OPBRIDGE_UNROLL for (int r = 0; r < Rows; ++r) {
      values[r] = simd::load(a + r * p.a_stride + i, count...);
    }
    OPBRIDGE_UNROLL for (int j = 0; j < kDotColumns; ++j) {
      const Floats weights = simd::load(b[j] + i, count...);
      OPBRIDGE_UNROLL for (int r = 0; r < Rows; ++r) {
        sums[r][j] = simd::fma(values[r], weights, sums[r][j]);
      }
    }
  };
  // The next tile's columns, if they follow these, and as much of what comes after the product.
  const float* const next = b[0] + kDotColumns * p.b_stride;
  const float* const upcoming = p.upcoming_count > 0 ? p.upcoming + column * p.depth : next;
  std::int64_t i = 0;
  for (; i + kLanes <= p.depth; i += kLanes) {
    OPBRIDGE_UNROLL for (int line = 0; line < kDotColumns * kLanes; line += 16) {
      __builtin_prefetch(next + i * kDotColumns + line);
      __builtin_prefetch(upcoming + i * kDotColumns + line, 0, 2);
    }
    add_terms(i);
  }
  if (i < p.depth) add_terms(i, p.depth - i);
  OPBRIDGE_UNROLL for (int r = 0; r < Rows; ++r) {
    OPBRIDGE_UNROLL for (int j = 0; j < kDotColumns; ++j) {
      if (j < columns) p.c.as()[(row + r) * p.c_stride + column + j] = simd::reduce_sum(sums[r][j]);
    }
  }
}

inline void multiply_by_dots(const PanelProduct& p) {
  for (std::int64_t column = 0; column < p.columns; column += kDotColumns) {
    std::int64_t row = 0;
    for (; row + 3 <= p.rows; row += 3) dot_tile<3>(p, row, column);
    if (p.rows - row == 2) dot_tile<2>(p, row, column);
    if (p.rows - row == 1) dot_tile<1>(p, row, column);
  }
  finish_in_place(p);
}

}  // namespace OPBRIDGE_TARGET
}  // namespace opbridge::cpu
