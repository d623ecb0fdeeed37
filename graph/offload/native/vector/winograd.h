// The three transforms of Winograd's F(4x4, 3x3).
//
// The interpolation points are 0, +-5/8, +-3/2 and infinity, which round far less than 0, +-1, +-2.
// Their Lagrange denominators go into the output transform, since the weights are transformed anew
// in every run and must be the cheapest of the three.
#pragma once

#include "graph/offload/native/vector/epilogue.h"

namespace opbridge::cpu {
inline namespace OPBRIDGE_TARGET {

inline constexpr float kNear = 0.625F;
inline constexpr float kFar = 1.5F;
inline constexpr float kNear2 = kNear * kNear;
inline constexpr float kFar2 = kFar * kFar;

/// factor * x + y
OPBRIDGE_SIMD_INLINE Floats scale_add(float factor, Floats x, Floats y) {
  return simd::fma(simd::splat(factor), x, y);
}

OPBRIDGE_SIMD_INLINE void transform_inputs(Floats (&d)[kWinogradInputs]) {
  const Floats even_near = scale_add(-kFar2, d[2], d[4]);
  const Floats odd_near = scale_add(-kFar2, d[1], d[3]);
  const Floats even_far = scale_add(-kNear2, d[2], d[4]);
  const Floats odd_far = scale_add(-kNear2, d[1], d[3]);
  d[0] = scale_add(kNear2 * kFar2, d[0], scale_add(-kNear2 - kFar2, d[2], d[4]));
  d[5] = scale_add(kNear2 * kFar2, d[1], scale_add(-kNear2 - kFar2, d[3], d[5]));
  d[1] = scale_add(kNear, odd_near, even_near);
  d[2] = scale_add(-kNear, odd_near, even_near);
  d[3] = scale_add(kFar, odd_far, even_far);
  d[4] = scale_add(-kFar, odd_far, even_far);
}

/// Leaves the outputs in the first four.
OPBRIDGE_SIMD_INLINE void transform_outputs(Floats (&m)[kWinogradInputs]) {
  constexpr float kZeroShare = 1 / (kNear2 * kFar2);
  constexpr float kNearShare = 1 / (2 * kNear2 * (kNear2 - kFar2));
  constexpr float kFarShare = 1 / (2 * kFar2 * (kFar2 - kNear2));
  const Floats even_near = (m[1] + m[2]) * kNearShare;
  const Floats odd_near = (m[1] - m[2]) * (kNearShare * kNear);
  const Floats even_far = (m[3] + m[4]) * kFarShare;
  const Floats odd_far = (m[3] - m[4]) * (kFarShare * kFar);
  m[0] = scale_add(kZeroShare, m[0], even_near + even_far);
  m[1] = odd_near + odd_far;
  m[2] = scale_add(kNear2, even_near, even_far * kFar2);
  m[3] = scale_add(kNear2, odd_near, scale_add(kFar2, odd_far, m[5]));
}

/// Where a tile's first output lies.
struct Corner {
  std::int64_t image, y, x;

  Corner(const Windows& w, std::int64_t tile) {
    const std::int64_t across = (w.across.output + kWinogradOutputs - 1) / kWinogradOutputs;
    const std::int64_t down = (w.down.output + kWinogradOutputs - 1) / kWinogradOutputs;
    image = tile / across / down;
    y = tile / across % down * kWinogradOutputs;
    x = tile % across * kWinogradOutputs;
  }
};

inline void winograd_input(const Windows& w, const WinogradTiles& given) {
  const WinogradTiles tiles = given;
  for (std::int64_t tile = 0; tile < tiles.count; ++tile) {
    const Corner corner(w, tiles.first + tile);
    // Null in the padding.
    const float* pixels[kWinogradInputs][kWinogradInputs];
    for (int i = 0; i < kWinogradInputs; ++i) {
      const std::int64_t y = corner.y + i - w.down.padding;
      for (int j = 0; j < kWinogradInputs; ++j) {
        const std::int64_t x = corner.x + j - w.across.padding;
        const bool is_inside = y >= 0 && y < w.down.input && x >= 0 && x < w.across.input;
        const std::int64_t pixel = (corner.image * w.down.input + y) * w.across.input + x;
        pixels[i][j] =
            is_inside ? w.input.as() + pixel * w.input_channels + tiles.first_channel : nullptr;
      }
    }
    for (std::int64_t c = 0; c < tiles.channels; c += kLanes) {
      Floats half[kWinogradInputs][kWinogradInputs];
      for (int i = 0; i < kWinogradInputs; ++i) {
        Floats d[kWinogradInputs];
        OPBRIDGE_UNROLL for (int j = 0; j < kWinogradInputs; ++j) {
          d[j] =
              pixels[i][j] != nullptr ? load_up_to(pixels[i][j] + c, tiles.channels - c) : Floats{};
        }
        transform_inputs(d);
        OPBRIDGE_UNROLL for (int j = 0; j < kWinogradInputs; ++j) half[j][i] = d[j];
      }
      float* const to = tiles.data + tile * tiles.tile_stride + c;
      for (int j = 0; j < kWinogradInputs; ++j) {
        Floats d[kWinogradInputs];
        OPBRIDGE_UNROLL for (int i = 0; i < kWinogradInputs; ++i) d[i] = half[j][i];
        transform_inputs(d);
        OPBRIDGE_UNROLL for (int i = 0; i < kWinogradInputs; ++i) {
          simd::store(to + (i * kWinogradInputs + j) * tiles.point_stride, d[i]);
        }
      }
    }
  }
}

inline void winograd_weights(const float* taps, std::int64_t tap_stride, std::int64_t count,
                             int row, float* points, std::int64_t point_stride) {
  constexpr float kPoints[kWinogradInputs] = {0, kNear, -kNear, kFar, -kFar, 0};
  const float point = kPoints[row];
  if (row == kWinogradInputs - 1) taps += 6 * tap_stride;
  for (std::int64_t i = 0; i < count; i += kLanes) {
    Floats g[3];
    OPBRIDGE_UNROLL for (int j = 0; j < 3; ++j) {
      const float* column = taps + j * tap_stride + i;
      g[j] = simd::load(column);
      if (point != 0) {
        const Floats rest = scale_add(point, simd::load(column + 6 * tap_stride),
                                      simd::load(column + 3 * tap_stride));
        g[j] = scale_add(point, rest, g[j]);
      }
    }
    const Floats even_near = scale_add(kNear2, g[2], g[0]);
    const Floats even_far = scale_add(kFar2, g[2], g[0]);
    simd::store(points + i, g[0]);
    simd::store(points + i + point_stride, scale_add(kNear, g[1], even_near));
    simd::store(points + i + 2 * point_stride, scale_add(-kNear, g[1], even_near));
    simd::store(points + i + 3 * point_stride, scale_add(kFar, g[1], even_far));
    simd::store(points + i + 4 * point_stride, scale_add(-kFar, g[1], even_far));
    simd::store(points + i + 5 * point_stride, g[2]);
  }
}

inline bool winograd_output(const Windows& windows, const WinogradTiles& given) {
  const Windows w = windows;
  const WinogradTiles tiles = given;
  Floats zeros{};
  for (std::int64_t tile = 0; tile < tiles.count; ++tile) {
    const Corner corner(w, tiles.first + tile);
    const std::int64_t height = lesser(kWinogradOutputs, w.down.output - corner.y);
    const std::int64_t width = lesser(kWinogradOutputs, w.across.output - corner.x);
    const std::int64_t first =
        (corner.image * w.down.output + corner.y) * w.across.output + corner.x;
    float* const output = w.output.as() + tiles.first_channel;
    for (std::int64_t c = 0; c < tiles.channels; c += kLanes) {
      const float* from = tiles.data + tile * tiles.tile_stride + c;
      const std::int64_t count = tiles.channels - c;
      Floats half[kWinogradOutputs][kWinogradInputs];
      for (int j = 0; j < kWinogradInputs; ++j) {
        Floats m[kWinogradInputs];
        OPBRIDGE_UNROLL for (int i = 0; i < kWinogradInputs; ++i) {
          m[i] = load_up_to(from + (i * kWinogradInputs + j) * tiles.point_stride, count);
        }
        transform_outputs(m);
        OPBRIDGE_UNROLL for (int i = 0; i < kWinogradOutputs; ++i) half[i][j] = m[i];
      }
      for (int i = 0; i < height; ++i) {
        Floats m[kWinogradInputs];
        OPBRIDGE_UNROLL for (int j = 0; j < kWinogradInputs; ++j) m[j] = half[i][j];
        transform_outputs(m);
        zeros = scale_add(0, (m[0] + m[1]) + (m[2] + m[3]), zeros);
        OPBRIDGE_UNROLL for (int j = 0; j < kWinogradOutputs; ++j) {
          if (j >= width) break;
          const std::int64_t pixel = first + i * w.across.output + j;
          store_up_to(output + pixel * w.output_channels + c,
                      begin_epilogue(m[j], w.epilogue, pixel, tiles.first_channel + c, count),
                      count);
        }
      }
    }
    for (int i = 0; i < height && is_curved(w.epilogue.activation); ++i) {
      float* row = output + (first + i * w.across.output) * w.output_channels;
      apply_curve({row, width, tiles.channels, w.output_channels}, w.epilogue.activation);
    }
  }
  return simd::reduce_sum(zeros) == 0;
}

}  // namespace OPBRIDGE_TARGET
}  // namespace opbridge::cpu
