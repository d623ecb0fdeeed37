// The softmax of one row, for the losses. `logit` maps the row's stored values to logits.
#pragma once

#include <opbridge/cuda.h>

// A bad target must stop the kernel in every build.
#undef NDEBUG
#include <cassert>
#include <cmath>

#include "cuda/rows.h"
#include "head.h"

namespace opbridge::library::inline OPBRIDGE_TARGET {

inline constexpr float kLowest = -INFINITY;

/// Left to choose, the compiler spills registers to fit one more block on a multiprocessor.
template <class T>
inline constexpr int kResidentBlocks = sizeof(T) == 8 ? 1 : 2;

struct AsStored {
  template <class W>
  __device__ W operator()(W stored) const {
    return stored;
  }
};

/// With 16-bit logits the precise exp would be slower than memory, and its last bits are not kept.
template <class T>
__device__ Wide<T> exp_for(Wide<T> x) {
  if constexpr (sizeof(T) == 2) {
    return __expf(x);
  } else {
    return exp(x);
  }
}

/// The host cannot read the targets without waiting, so this is a device assertion, as in PyTorch.
__device__ inline void check_target(int64_t target, int64_t classes) {
  assert(target >= 0 && target < classes && "cross_entropy: a target is out of range");
}

/// Up to four tiles per thread: a block of a long row then spends little of its life reducing.
template <class T>
cuda::Grid grid_for(int64_t rows, int64_t classes) {
  const dim3 block = block_for<T>(divide_up(classes, 4), 128);
  return {divide_up(rows, block.y), block};
}

/// Splits a row of any width and address into aligned packs, [begin, end), and the edges around
/// them.
template <class T>
struct Split {
  int64_t begin;
  int64_t end;

  /// `twin` is split alike. If its packs would not be aligned too, the row is all edge.
  __device__ Split(const T* row, const T* twin, int64_t width) {
    const auto lead = [](const T* at) { return (0 - reinterpret_cast<uintptr_t>(at)) % 16; };
    begin = lead(row) == lead(twin) ? smaller(lead(row) / sizeof(T), width) : width;
    end = width - (width - begin) % kPackSize<T>;
  }

  /// Calls `body(column)` for this thread's share of the edges.
  template <class Body>
  __device__ void for_edges(int64_t width, Body body) const {
#pragma unroll 1
    for (int64_t i = threadIdx.x; i < width - (end - begin); i += blockDim.x) {
      body(i < begin ? i : i - begin + end);
    }
  }
};

/// Calls `body(logits)` with arrays that hold this thread's share of a row, and otherwise `fill`.
template <class T, class Map, class Body>
__device__ void read_row(const T* row, int64_t classes, Map logit, Wide<T> fill, Body body) {
  using Row = Tile<T, kPackSize<T>>;
  const Split<T> split(row, row, classes);
#pragma unroll 1
  for (int64_t at = split.begin; at < split.end; at += Row::span()) {
    const auto limit = static_cast<int>(smaller(split.end - at, Row::span()));
    const Row tile = Row::load(row + at, limit);
    Wide<T> logits[Row::kSize];
#pragma unroll
    for (int i = 0; i < Row::kSize; ++i) {
      logits[i] = Row::column(i - i % kPackSize<T>) < limit ? logit(tile[i]) : fill;
    }
    body(logits);
  }
  split.for_edges(classes, [&](int64_t column) {
    const Wide<T> logits[] = {logit(static_cast<Wide<T>>(row[column]))};
    body(logits);
  });
}

/// Writes `map(value, is_target)` for each of this thread's values. `to` may be `from`.
template <class T, class Map>
__device__ void map_row(const T* from, T* to, int64_t classes, int64_t target, Map map) {
  using Row = Tile<T, kPackSize<T>>;
  const Split<T> split(from, to, classes);
#pragma unroll 1
  for (int64_t at = split.begin; at < split.end; at += Row::span()) {
    Row tile = Row::load(from + at, split.end - at);
    const int near = target >= at ? static_cast<int>(smaller(target - at, Row::span())) : -1;
#pragma unroll
    for (int i = 0; i < Row::kSize; ++i) tile.set(i, map(tile[i], Row::column(i) == near));
    tile.store(to + at, split.end - at);
  }
  split.for_edges(classes, [&](int64_t i) { to[i] = map(from[i], i == target); });
}

/// A logit's gap is `logit - max`. A NaN reaches `sum`, not `max`.
template <class T, bool WithMoment>
struct Softmax {
  Wide<T> max = kLowest;
  /// Of exp(gap).
  Wide<T> sum = 0;
  /// Of exp(gap) * gap.
  Wide<T> moment = 0;

  /// The whole block must call it, and each of a row's threads gets the result.
  template <class Map>
  __device__ static Softmax of(const T* row, int64_t classes, Map logit) {
    Softmax seen;
    read_row(row, classes, logit, kLowest, [&](const auto& logits) { seen.add(logits); });
    seen.raise_to(cuda::block_reduce(seen.max, [](auto a, auto b) { return fmax(a, b); }));
    return {seen.max, cuda::block_sum(seen.sum), WithMoment ? cuda::block_sum(seen.moment) : 0};
  }

  /// The log-probability of a target, of which `smoothing` is spread over all classes. The whole
  /// block must call it.
  template <class Map>
  __device__ double log_probability(const T* row, int64_t classes, Map logit, Wide<T> stored_target,
                                    double smoothing) const {
    double gap = static_cast<double>(logit(stored_target)) - max;
    if (smoothing > 0) {
      double gaps = 0;
      read_row(row, classes, logit, max, [&](const auto& logits) {
        Wide<T> added = 0;
        for (const Wide<T> each : logits) added += each - max;
        gaps += added;
      });
      gap = (1 - smoothing) * gap + smoothing * cuda::block_sum(gaps) / classes;
    }
    return gap - log(sum);
  }

  __device__ void raise_to(Wide<T> logit) {
    if (!(logit > max)) return;
    const Wide<T> factor = exp_for<T>(max - logit);
    sum *= factor;
    if constexpr (WithMoment) moment = moment * factor + weighted(sum, max - logit);
    max = logit;
  }

  template <int Count>
  __device__ void add(const Wide<T> (&logits)[Count]) {
    Wide<T> highest = logits[0];
#pragma unroll
    for (int i = 1; i < Count; ++i) highest = fmax(highest, logits[i]);
    raise_to(highest);
    const Wide<T> shift = max == kLowest ? 0 : max;
    Wide<T> added[2] = {};
#pragma unroll
    for (const Wide<T> logit : logits) {
      const Wide<T> weight = exp_for<T>(logit - shift);
      added[0] += weight;
      added[1] += weighted(weight, logit - shift);
    }
    sum += added[0];
    if constexpr (WithMoment) moment += added[1];
  }
};

}  // namespace opbridge::library::inline OPBRIDGE_TARGET
