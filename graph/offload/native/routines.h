// The inner loops, which `vector` builds once for each CPU level. Each runs on one thread.
// This header holds plain data only: a function here could be linked in from the wrong level.
#pragma once

#include <cstdint>

#include "graph/offload/native/activation.h"

namespace opbridge::cpu {

/// How many rows of a product stay in registers, at every level.
inline constexpr int kTileRows = 6;

/// `count` runs of `length` bytes, `stride` bytes apart.
struct Runs {
  const char* data = nullptr;
  std::int64_t count = 0, length = 0, stride = 0;
};

/// A row that was quantised to unsigned bytes stands for `step * (byte - zero)`.
struct Quantization {
  float step = 0;
  float zero = 0;
};

/// c = epilogue(a * b), where b is at most one panel wide. Both are in words, which their strides
/// and the depth count.
struct PanelProduct {
  std::int64_t rows = 0;
  std::int64_t columns = 0;

  /// A row of `a` is `segments` runs of `depth` words, which are `a_step` apart. Run s of row r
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

  /// Float32, unless the factors are narrow.
  Pointer c;
  std::int64_t c_stride = 0;
  /// Its residual may be `c` itself.
  Epilogue epilogue;
  /// Saves fetching it.
  bool c_is_cached = false;

  /// One for each row, if `a` is narrow and stands for other values.
  const Quantization* quantizations = nullptr;
  /// The sum of each column of b, which takes away what the rows' zeros add. Null for none.
  const float* column_sums = nullptr;

  /// Memory to draw into the cache meanwhile: the weights that come next.
  const float* upcoming = nullptr;
  std::int64_t upcoming_count = 0;
  /// The same for the piece of an operand that is copied next, which would wait for each run.
  Runs scattered;
};

/// A piece of a matrix, to be copied into the order in which a product reads it.
struct Slab {
  ConstPointer data;
  /// Along the axis that the product sums over.
  std::int64_t depth = 0;
  std::int64_t depth_stride = 0;
  /// Along the other axis.
  std::int64_t width = 0;
  std::int64_t width_stride = 0;
};

/// Rows to be copied, in the precision of `to`. Neither side is int8.
struct RowCopy {
  ConstPointer from;
  std::int64_t from_stride = 0;
  /// Between the values of a row.
  std::int64_t from_step = 1;
  Pointer to;
  std::int64_t to_stride = 0;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  /// How many zeros follow each row. Less than a word's worth of bytes.
  std::int64_t zeros = 0;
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
  /// Both are float32, unless the weights are narrow.
  ConstPointer input;
  /// Overlaps no operand.
  Pointer output;
  /// Each pixel is a row.
  Epilogue epilogue;
  /// For bfloat16 weights and 3 or 4 channels: the input may instead be compact with channels
  /// first.
  bool has_planes = false;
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

inline constexpr std::int64_t kMostScoreRows = 48;

/// Up to kMostScoreRows rows of attention scores.
struct Scores {
  /// Each row is writable up to a whole vector past `count`.
  float* data = nullptr;
  std::int64_t rows = 0;
  std::int64_t stride = 0;
  std::int64_t count = 0;
  /// In row r, those from `visible + r * visible_step` on get no weight.
  std::int64_t visible = 0;
  std::int64_t visible_step = 0;
  float scale = 1;
  /// Added after the scaling. May be null.
  ConstPointer mask;
  std::int64_t mask_stride = 0;
};

/// A row's softmax divides by `total * exp(peak)`. As one logarithm, a large peak would round the
/// total away. Both are 0 if all the scores are masked.
struct Denominator {
  float peak = 0;
  float total = 0;
};

/// The same rows, on the way back.
struct ScoreGradients {
  /// They become the weights.
  Scores scores;
  /// Those of the weights, which become those of the scores. They lie as the scores do.
  float* gradients = nullptr;
  const float* log_sum_exp = nullptr;
  std::int64_t log_sum_exp_stride = 0;
  /// The rows of attention's output and of its gradient, which have one precision.
  ConstPointer output;
  std::int64_t output_stride = 0;
  ConstPointer output_gradient;
  std::int64_t output_gradient_stride = 0;
  std::int64_t width = 0;
};

using Multiply = void (*)(const PanelProduct& product);

/// For factors of one precision. A slab is rounded to that, and only an int8 slab gives int8.
struct ProductRoutines {
  Multiply multiply;
  /// The same with the processor's instruction for a word's terms. Null if the level has none.
  Multiply multiply_by_instruction;
  /// Writes [depth in words][width rounded up to the lanes], padded with zeros.
  void (*pack_panel)(const Slab& slab, float* to);
  /// Writes [tile][depth in words][kTileRows]. Needs width_stride 1. Null for int8.
  void (*pack_tiles)(const Slab& slab, float* to);
};

struct Routines {
  /// Floats in a vector, and columns in a panel.
  std::int64_t lanes;
  std::int64_t panel_width;
  /// How much of a sum to take at once, so that a panel stays in the cache.
  std::int64_t panel_depth;

  /// By Precision.
  ProductRoutines products[3];
  /// With a float in `a` for each byte of `b`, so that `a_step` is 4.
  Multiply multiply_floats_by_bytes;
  /// Needs a_step 1, one segment and no row offsets. Here `b_stride` separates the columns of b,
  /// each of which is contiguous, and there may be any number. The residual must not be `c`.
  void (*multiply_by_dots)(const PanelProduct& product);
  /// Writes the epilogue of finished sums to `c`, where they may lie. At most one panel wide.
  void (*finish)(const PanelProduct& product, ConstPointer sums, std::int64_t sums_stride);

  void (*copy_rows)(const RowCopy& copy);
  /// Writes two words of bfloat16 for each pixel, from 3 or 4 rows that are `stride` apart.
  void (*interleave)(ConstPointer planes, std::int64_t stride, std::int64_t channels,
                     std::int64_t pixels, float* to);
  /// Writes whole words. The step is NaN, and the bytes are undefined, if they cannot stand for the
  /// row: it is not finite, or its range is too large or too small for a float to divide.
  Quantization (*quantize)(const float* row, std::int64_t count, float* to);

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

  /// Turns scores into weights, or zeros if all in a row are masked. With `shares`, each row starts
  /// with bfloat16 weights that are still to be multiplied by its step.
  void (*softmax)(const Scores& scores, Quantization* shares, Denominator* denominators);
  void (*softmax_backward)(const ScoreGradients& rows);
};

extern const Routines kLevel1Routines;
#if defined(__x86_64__)
extern const Routines kLevel3Routines;
extern const Routines kLevel4Routines;
#endif

}  // namespace opbridge::cpu
