// The heart of matmul, convolution and attention: a tile of sums in registers.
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
  /// For the tiles that apply it themselves. Of the activations, only a clamp is.
  Epilogue epilogue;
  /// An address that advances by `prefetch_step` bytes with each word of the sums.
  std::uintptr_t prefetch;
  std::int64_t prefetch_step;
};

/// To float32, with a residual of float32 and no scale.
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
    if (epilogue.residual) {
      OPBRIDGE_UNROLL for (int v = 0; v < Vectors; ++v) {
        row[v] += simd::load(epilogue.residual.as() + r * epilogue.residual_stride + v * kLanes);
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

/// `Terms` says how words are multiplied. It takes each in `kParts` steps, where `left` and `right`
/// give that part of the two factors, and `add` adds their product to a sum.
template <class Terms, int Rows, int Vectors>
void multiply_tile(const PanelProduct& p, Tile& tile) {
  typename Terms::Sum sums[Rows][Vectors];
  const float* a[Rows];
  OPBRIDGE_UNROLL for (int r = 0; r < Rows; ++r) {
    a[r] = tile.a[r];
    OPBRIDGE_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = typename Terms::Sum{};
  }
  const float* b = p.b;
  const std::int64_t a_step = p.a_step;
  const std::int64_t b_stride = p.b_stride;
  const std::int64_t prefetch_step = tile.prefetch_step;
  std::uintptr_t prefetch = tile.prefetch;
  for (std::int64_t segment = 0; segment < p.segments; ++segment) {
    std::int64_t i = p.segment_offsets != nullptr ? p.segment_offsets[segment] : 0;
    for (std::int64_t left = p.depth; left > 0; --left) {
      // A row or two take so little time that the next panel would not have arrived.
      constexpr int kLines = Rows <= 2 ? (Vectors * kLanes + 15) / 16 : 1;
      OPBRIDGE_UNROLL for (int line = 0; line < kLines; ++line) {
        __builtin_prefetch(reinterpret_cast<const char*>(prefetch) + 64 * line, 0,
                           Rows <= 2 ? 3 : 2);
      }
      OPBRIDGE_UNROLL for (int part = 0; part < Terms::kParts; ++part) {
        // Words that were kept for their next part would crowd the sums out of the registers.
        if constexpr (Terms::kParts > 1 && Rows > 2) __asm__ volatile("" ::: "memory");
        decltype(Terms::right(b, 0)) row[Vectors];
        OPBRIDGE_UNROLL for (int v = 0; v < Vectors; ++v) {
          row[v] = Terms::right(b + v * kLanes, part);
        }
        OPBRIDGE_UNROLL for (int r = 0; r < Rows; ++r) {
          const auto value = Terms::left(a[r] + i, part);
          OPBRIDGE_UNROLL for (int v = 0; v < Vectors; ++v) {
            sums[r][v] = Terms::add(value, row[v], sums[r][v]);
          }
        }
      }
      i += a_step;
      b += b_stride;
      prefetch += prefetch_step;
    }
  }
  tile.prefetch = prefetch;
  Terms::store(tile, sums);
}

using TileFunction = void (*)(const PanelProduct&, Tile&);

template <class Terms, int Vectors = kTileVectors>
const TileFunction* tile_functions(std::int64_t columns) {
  static constexpr TileFunction kByRows[kTileRows] = {
      multiply_tile<Terms, 1, Vectors>, multiply_tile<Terms, 2, Vectors>,
      multiply_tile<Terms, 3, Vectors>, multiply_tile<Terms, 4, Vectors>,
      multiply_tile<Terms, 5, Vectors>, multiply_tile<Terms, 6, Vectors>};
  if constexpr (Vectors > 1) {
    if (columns <= (Vectors - 1) * kLanes) return tile_functions<Terms, Vectors - 1>(columns);
  }
  return kByRows;
}

OPBRIDGE_SIMD_INLINE void prefetch_patch(ConstPointer data, std::int64_t rows, std::int64_t columns,
                                         std::int64_t stride) {
  const std::int64_t size = bytes_each(data.type);
  for (std::int64_t row = 0; row < rows; ++row) {
    const char* const start = data.as<char>() + row * stride * size;
    for (std::int64_t i = 0; i < columns * size; i += 64) __builtin_prefetch(start + i);
  }
}

/// Draws runs into the second-level cache, a few lines at each turn.
class Trickle {
 public:
  Trickle(const Runs& runs, std::int64_t turns) : runs_(runs) {
    if (runs.count > 0) each_ = (runs.count * ((runs.length + 63) / 64) + turns - 1) / turns;
  }

  OPBRIDGE_SIMD_INLINE void take_turn() {
    for (std::int64_t left = each_; left > 0 && run_ < runs_.count; --left) {
      __builtin_prefetch(runs_.data + run_ * runs_.stride + at_, 0, 2);
      at_ += 64;
      if (at_ < runs_.length) continue;
      at_ = 0;
      ++run_;
    }
  }

 private:
  Runs runs_;
  std::int64_t each_ = 0, run_ = 0, at_ = 0;
};

/// Calls `compute(tile, row, rows)` for each tile of the product, with its rows of `a` set.
template <class Compute>
OPBRIDGE_SIMD_INLINE void for_each_tile(const PanelProduct& p, const Compute& compute) {
  if (p.rows == 0) return;
  const std::int64_t tiles = (p.rows + kTileRows - 1) / kTileRows;
  Tile tile{.prefetch = reinterpret_cast<std::uintptr_t>(p.upcoming != nullptr ? p.upcoming : p.b)};
  if (p.upcoming_count > 0) {
    const std::int64_t terms = tiles * p.segments * p.depth;
    tile.prefetch_step =
        lesser(p.rows <= 2 ? 4 * kPanelWidth : 64, (4 * p.upcoming_count + terms) / (terms + 1));
  }
  const ConstPointer residual = p.epilogue.residual;
  Trickle trickle(p.scattered, tiles);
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
    if (!p.c_is_cached) prefetch_patch(p.c + row * p.c_stride, rows, p.columns, p.c_stride);
    if (residual && residual.address != p.c.address) {
      const std::int64_t stride = p.epilogue.residual_stride;
      prefetch_patch(residual + row * stride, rows, p.columns, stride);
    }
    compute(tile, row, rows);
    row += rows;
  }
}

}  // namespace OPBRIDGE_TARGET
}  // namespace opbridge::cpu
