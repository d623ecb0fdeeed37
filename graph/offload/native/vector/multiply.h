// The products at the heart of matmul, convolution and attention: a tile of sums in registers.
#pragma once

#include "graph/offload/native/vector/epilogue.h"

namespace opbridge::cpu {
inline namespace OPBRIDGE_TARGET {

/// With kTileRows rows, this leaves just enough registers for one row of b and one value of a.
inline constexpr int kTileVectors = kLanes == 16 ? 4 : 2;
inline constexpr std::int64_t kPanelWidth = kTileVectors * kLanes;

/// What changes from one tile of a PanelProduct to the next.
struct Tile {
  const float* a[kTileRows];
  float* c;
  std::int64_t c_stride;
  /// Only a clamp is applied here.
  Epilogue epilogue;
  /// An address that advances by `prefetch_step` bytes with each term of the sums.
  std::uintptr_t prefetch;
  std::int64_t prefetch_step;
};

template <int Rows, int Vectors>
OPBRIDGE_SIMD_INLINE void store_tile(const Tile& tile, Floats (&sums)[Rows][Vectors]) {
  const Epilogue epilogue = tile.epilogue;
  float* const c = tile.c;
  const std::int64_t c_stride = tile.c_stride;
  OPBRIDGE_UNROLL for (int r = 0; r < Rows; ++r) {
    Floats(&row)[Vectors] = sums[r];
    if (epilogue.bias != nullptr) {
      OPBRIDGE_UNROLL for (int v = 0; v < Vectors; ++v) {
        row[v] += simd::load(epilogue.bias + v * kLanes);
      }
    }
    if (epilogue.residual != nullptr) {
      OPBRIDGE_UNROLL for (int v = 0; v < Vectors; ++v) {
        row[v] += simd::load(epilogue.residual + r * epilogue.residual_stride + v * kLanes);
      }
    }
    if (epilogue.activation.kind == Activation::Kind::kClamp) {
      OPBRIDGE_UNROLL for (int v = 0; v < Vectors; ++v) {
        row[v] = clamp(row[v], epilogue.activation.low, epilogue.activation.high);
      }
    }
    OPBRIDGE_UNROLL for (int v = 0; v < Vectors; ++v) {
      simd::store(c + r * c_stride + v * kLanes, row[v]);
    }
  }
}

template <int Rows, int Vectors>
void multiply_tile(const PanelProduct& p, Tile& tile) {
  Floats sums[Rows][Vectors];
  OPBRIDGE_UNROLL for (int r = 0; r < Rows; ++r) {
    OPBRIDGE_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = Floats{};
  }
  const float* b = p.b;
  std::uintptr_t prefetch = tile.prefetch;
  for (std::int64_t segment = 0; segment < p.segments; ++segment) {
    std::int64_t i = p.segment_offsets != nullptr ? p.segment_offsets[segment] : 0;
    for (std::int64_t left = p.depth; left > 0; --left) {
      Floats row[Vectors];
      OPBRIDGE_UNROLL for (int v = 0; v < Vectors; ++v) row[v] = simd::load(b + v * kLanes);
      __builtin_prefetch(reinterpret_cast<const void*>(prefetch), 0, 2);
      OPBRIDGE_UNROLL for (int r = 0; r < Rows; ++r) {
        const Floats value = simd::splat(tile.a[r][i]);
        OPBRIDGE_UNROLL for (int v = 0; v < Vectors; ++v) {
          sums[r][v] = simd::fma(value, row[v], sums[r][v]);
        }
      }
      i += p.a_step;
      b += p.b_stride;
      prefetch += tile.prefetch_step;
    }
  }
  tile.prefetch = prefetch;
  store_tile(tile, sums);
}

using TileFunction = void (*)(const PanelProduct&, Tile&);

template <int Vectors = kTileVectors>
const TileFunction* tile_functions(std::int64_t vectors) {
  static constexpr TileFunction kByRows[kTileRows] = {
      multiply_tile<1, Vectors>, multiply_tile<2, Vectors>, multiply_tile<3, Vectors>,
      multiply_tile<4, Vectors>, multiply_tile<5, Vectors>, multiply_tile<6, Vectors>};
  if constexpr (Vectors > 1) {
    if (vectors < Vectors) return tile_functions<Vectors - 1>(vectors);
  }
  return kByRows;
}

OPBRIDGE_SIMD_INLINE void prefetch_patch(const float* data, std::int64_t rows, std::int64_t columns,
                                         std::int64_t stride) {
  for (std::int64_t row = 0; row < rows; ++row) {
    for (std::int64_t i = 0; i < columns; i += 16) __builtin_prefetch(data + row * stride + i);
  }
}

/// Draws runs into the second-level cache, a few lines at each turn.
class Trickle {
 public:
  Trickle(const Runs& runs, std::int64_t turns) : runs_(runs) {
    if (runs.count > 0) each_ = (runs.count * ((runs.length + 15) / 16) + turns - 1) / turns;
  }

  OPBRIDGE_SIMD_INLINE void take_turn() {
    for (std::int64_t left = each_; left > 0 && run_ < runs_.count; --left) {
      __builtin_prefetch(runs_.data + run_ * runs_.stride + at_, 0, 2);
      at_ += 16;
      if (at_ < runs_.length) continue;
      at_ = 0;
      ++run_;
    }
  }

 private:
  Runs runs_;
  std::int64_t each_ = 0, run_ = 0, at_ = 0;
};

inline void multiply(const PanelProduct& p) {
  const TileFunction* functions = tile_functions((p.columns + kLanes - 1) / kLanes);
  const bool is_ragged = p.columns % kLanes != 0;
  alignas(64) float spare[kTileRows * kPanelWidth];
  Tile tile{.c = spare, .c_stride = kPanelWidth};
  tile.prefetch = reinterpret_cast<std::uintptr_t>(p.upcoming != nullptr ? p.upcoming : p.b);
  if (p.upcoming_count > 0) {
    const std::int64_t terms = (p.rows + kTileRows - 1) / kTileRows * p.segments * p.depth;
    tile.prefetch_step = lesser(64, (4 * p.upcoming_count + terms) / (terms + 1));
  }

  Epilogue epilogue = p.epilogue;
  Trickle trickle(p.scattered, (p.rows + kTileRows - 1) / kTileRows);
  for (std::int64_t row = 0; row < p.rows;) {
    trickle.take_turn();
    // A tile of one or two rows waits for its loads, so the last two tiles share evenly.
    const std::int64_t left = p.rows - row;
    const std::int64_t rows =
        left > kTileRows && left <= kTileRows + 2 ? left / 2 : lesser(left, kTileRows);
    for (std::int64_t r = 0; r < rows; ++r) {
      tile.a[r] =
          p.a + (p.row_offsets != nullptr ? p.row_offsets[row + r] : (row + r) * p.a_stride);
    }
    const Patch patch{p.c + row * p.c_stride, rows, p.columns, p.c_stride};
    prefetch_patch(patch.data, rows, p.columns, p.c_stride);
    if (p.epilogue.residual != nullptr) {
      epilogue.residual = p.epilogue.residual + row * epilogue.residual_stride;
      if (epilogue.residual != patch.data) {
        prefetch_patch(epilogue.residual, rows, p.columns, epilogue.residual_stride);
      }
    }
    if (is_ragged) {
      functions[rows - 1](p, tile);
      finish(patch, spare, kPanelWidth, epilogue);
    } else {
      tile.c = patch.data;
      tile.c_stride = p.c_stride;
      tile.epilogue = epilogue;
      functions[rows - 1](p, tile);
      if (is_curved(epilogue.activation)) apply_curve(patch, epilogue.activation);
    }
    row += rows;
  }
}

inline void finish_in_place(const PanelProduct& p) {
  finish({p.c, p.rows, p.columns, p.c_stride}, p.c, p.c_stride, p.epilogue);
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
      if (j < columns) p.c[(row + r) * p.c_stride + column + j] = simd::reduce_sum(sums[r][j]);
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
