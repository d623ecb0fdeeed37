// The inner loops, which `vector` builds once for each CPU level. Each runs on one thread.
// This header holds plain data only: a function here could be linked in from the wrong level.
#pragma once

#include <cstdint>

#include "graph/offload/native/activation.h"

namespace opbridge::cpu {

/// How many rows of a product stay in registers, at every level.
inline constexpr int kTileRows = 6;

/// `count` runs of `length` floats, `stride` floats apart.
struct Runs {
  const float* data = nullptr;
  std::int64_t count = 0, length = 0, stride = 0;
};

/// c = epilogue(a * b), where b is at most one panel wide. Strides count elements.
struct PanelProduct {
  std::int64_t rows = 0;
  std::int64_t columns = 0;

  /// A row of `a` is `segments` runs of `depth` elements, which are `a_step` apart. Run s of row r
  /// starts at a + row_offsets[r] + segment_offsets[s]. That is how a convolution reads in place.
  const float* a = nullptr;
  std::int64_t a_step = 1;
  std::int64_t depth = 0;
  std::int64_t segments = 1;
  /// May be null if there is one segment.
  const std::int64_t* segment_offsets = nullptr;
  /// If null, rows are `a_stride` apart.
  const std::int64_t* row_offsets = nullptr;
  std::int64_t a_stride = 0;

  /// Read in whole vectors, so each row must be readable up to the next multiple of the lanes.
  const float* b = nullptr;
  std::int64_t b_stride = 0;

  float* c = nullptr;
  std::int64_t c_stride = 0;
  /// Its residual may be `c` itself.
  Epilogue epilogue;

  /// Memory to draw into the cache meanwhile: the weights that come next.
  const float* upcoming = nullptr;
  std::int64_t upcoming_count = 0;
  /// The same for the piece of an operand that is copied next, which would wait for each run.
  Runs scattered;
};

/// A piece of a matrix, to be copied into the order in which a product reads it.
struct Slab {
  const float* data = nullptr;
  /// Along the axis that the product sums over.
  std::int64_t depth = 0;
  std::int64_t depth_stride = 0;
  /// Along the other axis.
  std::int64_t width = 0;
  std::int64_t width_stride = 0;
};

/// How a window slides along one axis of an image. The padding at the far end follows from these.
struct Slide {
  std::int64_t input = 1;
  std::int64_t output = 1;
  std::int64_t kernel = 1;
  std::int64_t stride = 1;
  std::int64_t dilation = 1;
  std::int64_t padding = 0;
};

/// Compact channels-last images, and the window that slides over them.
struct Windows {
  std::int64_t batch = 1;
  Slide down;
  Slide across;
  std::int64_t input_channels = 1;
  std::int64_t output_channels = 1;
  const float* input = nullptr;
  /// Overlaps no operand.
  float* output = nullptr;
  /// Each pixel is a row.
  Epilogue epilogue;
};

/// Winograd's F(4x4, 3x3) turns each 6x6 tile of the input into a 4x4 tile of the output.
inline constexpr int kWinogradOutputs = 4;
inline constexpr int kWinogradInputs = 6;
inline constexpr int kWinogradPoints = kWinogradInputs * kWinogradInputs;

/// Some channels of consecutive tiles, in the transformed domain.
struct WinogradTiles {
  /// Tiles are counted in row-major order, on through the batch.
  std::int64_t first = 0;
  std::int64_t count = 0;
  std::int64_t first_channel = 0;
  std::int64_t channels = 0;
  /// [point][tile][channel], where both strides are whole vectors.
  float* data = nullptr;
  std::int64_t point_stride = 0;
  std::int64_t tile_stride = 0;
};

/// One row of attention scores.
struct Scores {
  /// Writable up to a whole vector past `count`.
  float* data = nullptr;
  std::int64_t count = 0;
  /// Those from here on get no weight.
  std::int64_t visible = 0;
  float scale = 1;
  /// Added after the scaling. May be null.
  const float* mask = nullptr;
};

/// The same row, on the way back.
struct ScoreGradients {
  /// They become the weights.
  Scores scores;
  /// Those of the weights, which become those of the scores. As writable as the scores.
  float* gradients = nullptr;
  float log_sum_exp = 0;
  /// The row of attention's output, and its gradient.
  const float* output = nullptr;
  const float* output_gradient = nullptr;
  std::int64_t width = 0;
};

struct Routines {
  /// Floats in a vector, and columns in a panel.
  std::int64_t lanes;
  std::int64_t panel_width;
  /// How much of a sum to take at once, so that a panel stays in the cache.
  std::int64_t panel_depth;

  void (*multiply)(const PanelProduct& product);
  /// Needs a_step 1, one segment and no row offsets. Here `b_stride` separates the columns of b,
  /// each of which is contiguous, and there may be any number. The residual must not be `c`.
  void (*multiply_by_dots)(const PanelProduct& product);
  /// Applies the epilogue to what is already in `c`.
  void (*finish)(const PanelProduct& product);
  /// Writes [depth][width rounded up to the lanes], padded with zeros. At most one panel wide.
  void (*pack_panel)(const Slab& slab, float* to);
  /// Writes [tile][depth][kTileRows]. Needs width_stride 1.
  void (*pack_tiles)(const Slab& slab, float* to);

  /// Both compute one row of the output, counted on through the batch. `weights` is [tap][channel].
  void (*depthwise_row)(const Windows& windows, std::int64_t row, const float* weights);
  void (*max_pool_row)(const Windows& windows, std::int64_t row);

  void (*winograd_input)(const Windows& windows, const WinogradTiles& tiles);
  /// Reads `count` weights of each of the nine taps, and writes those of one row of points.
  /// `count` is whole vectors.
  void (*winograd_weights)(const float* taps, std::int64_t tap_stride, std::int64_t count, int row,
                           float* points, std::int64_t point_stride);
  /// Applies the epilogue too. False if some sum is not finite.
  bool (*winograd_output)(const Windows& windows, const WinogradTiles& tiles);

  /// Turns scores into weights, or zeros if all are masked. Returns their log-sum-exp, which
  /// is then minus infinity.
  float (*softmax)(const Scores& scores);
  void (*softmax_backward)(const ScoreGradients& row);
};

extern const Routines kLevel1Routines;
#if defined(__x86_64__)
extern const Routines kLevel3Routines;
extern const Routines kLevel4Routines;
#endif

}  // namespace opbridge::cpu
