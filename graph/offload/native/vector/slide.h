// Windows in which each channel stays by itself: depthwise convolution and pooling.
#pragma once

#include "graph/offload/native/vector/epilogue.h"

namespace opbridge::cpu {
inline namespace OPBRIDGE_TARGET {

/// The taps of one window that fall inside the image.
struct Taps {
  std::int64_t first;
  std::int64_t count;
  /// Where the first lies in the image.
  std::int64_t position;
};

OPBRIDGE_SIMD_INLINE Taps taps_inside(const Slide& slide, std::int64_t output) {
  Taps taps{0, slide.kernel, output * slide.stride - slide.padding};
  for (; taps.count > 0 && taps.position < 0; --taps.count, ++taps.first) {
    taps.position += slide.dilation;
  }
  while (taps.count > 0 && taps.position + (taps.count - 1) * slide.dilation >= slide.input) {
    --taps.count;
  }
  return taps;
}

/// `Pixels` neighbours whose windows are cut alike. Without weights, it takes their maxima.
template <bool Weighted, int Pixels>
void slide_over(const Windows& given, const float* image, Taps down, Taps across,
                std::int64_t pixel, const float* weights) {
  const Windows w = given;
  const std::int64_t channels = w.input_channels;
  const std::int64_t pixel_step = w.across.stride * channels;
  const auto compute = [&](std::int64_t c, std::int64_t count) __attribute__((always_inline)) {
    Floats results[Pixels];
    OPBRIDGE_UNROLL for (int p = 0; p < Pixels; ++p) {
      results[p] = simd::splat(Weighted ? 0 : -__builtin_inff());
    }
    for (std::int64_t i = 0; i < down.count; ++i) {
      const std::int64_t y = down.position + i * w.down.dilation;
      std::int64_t at = (y * w.across.input + across.position) * channels + c;
      std::int64_t tap = ((down.first + i) * w.across.kernel + across.first) * channels + c;
      for (std::int64_t j = 0; j < across.count; ++j) {
        const Floats weight = Weighted ? load_up_to(weights + tap, count) : Floats{};
        OPBRIDGE_UNROLL for (int p = 0; p < Pixels; ++p) {
          const Floats x = load_up_to(image + at + p * pixel_step, count);
          results[p] = Weighted ? simd::fma(x, weight, results[p]) : simd::maximum(x, results[p]);
        }
        at += w.across.dilation * channels;
        tap += channels;
      }
    }
    OPBRIDGE_UNROLL for (int p = 0; p < Pixels; ++p) {
      store_up_to(w.output.as() + (pixel + p) * channels + c,
                  begin_epilogue(results[p], w.epilogue, pixel + p, c, count), count);
    }
  };
  std::int64_t c = 0;
  for (; c + kLanes <= channels; c += kLanes) compute(c, kLanes);
  if (c < channels) compute(c, channels - c);
}

template <bool Weighted>
void slide_along(const Windows& w, std::int64_t row, const float* weights) {
  constexpr int kMany = 6;
  constexpr int kFew = 3;
  const std::int64_t width = w.across.output;
  const float* image =
      w.input.as() + row / w.down.output * w.down.input * w.across.input * w.input_channels;
  const Taps down = taps_inside(w.down, row % w.down.output);
  for (std::int64_t x = 0; x < width;) {
    const Taps across = taps_inside(w.across, x);
    const auto are_whole = [&](std::int64_t pixels) {
      return across.count == w.across.kernel && x + pixels <= width &&
             taps_inside(w.across, x + pixels - 1).count == across.count;
    };
    const int pixels = are_whole(kMany) ? kMany : are_whole(kFew) ? kFew : 1;
    const auto function = pixels == kMany  ? slide_over<Weighted, kMany>
                          : pixels == kFew ? slide_over<Weighted, kFew>
                                           : slide_over<Weighted, 1>;
    function(w, image, down, across, row * width + x, weights);
    x += pixels;
  }
  const std::int64_t count = width * w.output_channels;
  apply_curve({w.output.as() + row * count, 1, count, count}, w.epilogue.activation);
}

inline void depthwise_row(const Windows& windows, std::int64_t row, const float* weights) {
  slide_along<true>(windows, row, weights);
}

inline void max_pool_row(const Windows& windows, std::int64_t row) {
  slide_along<false>(windows, row, nullptr);
}

}  // namespace OPBRIDGE_TARGET
}  // namespace opbridge::cpu
