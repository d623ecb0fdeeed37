// The inner loops, which graph/cpu/vector builds once for each CPU level. Each runs on one thread.
// This header holds plain data only: a function here could be linked in from the wrong level.
#pragma once

#include <cstdint>

#include "graph/cpu/activation.h"

namespace opbridge::cpu {

/// How many rows of a product stay in registers, at every level.
inline constexpr int kTileRows = 6;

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
  /// Writes [depth][width rounded up to the lanes], padded with zeros. At most one panel wide.
  void (*pack_panel)(const Slab& slab, float* to);
  /// Writes [tile][depth][kTileRows]. Needs width_stride 1.
  void (*pack_tiles)(const Slab& slab, float* to);
};

extern const Routines kLevel1Routines;
#if defined(__x86_64__)
extern const Routines kLevel3Routines;
extern const Routines kLevel4Routines;
#endif

}  // namespace opbridge::cpu
