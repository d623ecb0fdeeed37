// How a block's threads share rows: blockDim.x threads to a row, and blockDim.y rows to a block.
#pragma once

#include <opbridge/cuda.h>

#include "counts.h"

namespace opbridge::library::inline OPBRIDGE_TARGET {

inline constexpr int kMaxThreads = 512;

template <class T>
inline constexpr int kPackSize = cuda::Pack<T>::kSize;

/// The elements that a thread loads before it uses any: enough in flight to fill the memory bus.
template <class T>
inline constexpr int kTileSize = 64 / sizeof(Wide<T>);

/// Gives a row one tile per thread if a block can, and adds rows up to `threads` threads.
/// Tiles of single elements need a whole warp to a row.
template <class T>
dim3 block_for(int64_t width, unsigned threads, bool packs = true) {
  const auto wanted = static_cast<unsigned>(smaller(divide_up(width, kTileSize<T>), kMaxThreads));
  unsigned across = packs ? 1 : cuda::kWarpSize;
  while (across < wanted) across += across < cuda::kWarpSize ? across : cuda::kWarpSize;
  return {across, across < threads ? threads / across : 1};
}

__device__ inline int64_t row_index() { return int64_t{blockIdx.x} * blockDim.y + threadIdx.y; }

/// One thread's share of the `span()` elements that a row's threads cover at a time. It moves in
/// packs of N, and neighbouring threads hold neighbouring packs.
template <class T, int N>
struct Tile {
  static constexpr int kSize = kTileSize<T>;
  cuda::Pack<T, N> packs[kSize / N];

  __device__ static int span() { return static_cast<int>(blockDim.x) * kSize; }

  /// Where element `i` lies within the span.
  __device__ static int column(int i) {
    if constexpr (N == 1) {
      // Constant distances, or the addresses of so many loads would crowd the registers.
      const auto lane = static_cast<int>(threadIdx.x % cuda::kWarpSize);
      return (static_cast<int>(threadIdx.x) - lane) * kSize + lane + i * cuda::kWarpSize;
    } else {
      return static_cast<int>(i / N * blockDim.x + threadIdx.x) * N + i % N;
    }
  }

  /// `count` elements remain from `from` on, a multiple of N. Those past them read as `fill`.
  __device__ static Tile load(const T* from, int64_t count, Wide<T> fill = 0) {
    const auto limit = static_cast<int>(smaller(count, span()));
    Tile tile;
#pragma unroll
    for (int i = 0; i < kSize; ++i) tile.set(i, fill);
#pragma unroll
    for (int i = 0; i < kSize; i += N) {
      if (column(i) < limit) tile.packs[i / N] = cuda::Pack<T, N>::load(from + column(i));
    }
    return tile;
  }

  /// Starts moving up to one span into the L2 cache.
  __device__ static void prefetch(const T* from, int count) {
    constexpr int kSector = 32 / sizeof(T);
#pragma unroll
    for (int i = 0; i < kSize / kSector; ++i) {
      const auto at = static_cast<int>(i * blockDim.x + threadIdx.x) * kSector;
      if (at < count) asm volatile("prefetch.L2 [%0];" : : "l"(from + at));
    }
  }

  __device__ void store(T* to, int64_t count) const {
    const auto limit = static_cast<int>(smaller(count, span()));
#pragma unroll
    for (int i = 0; i < kSize; i += N) {
      if (column(i) < limit) packs[i / N].store(to + column(i));
    }
  }

  __device__ Wide<T> operator[](int i) const { return packs[i / N].values[i % N]; }
  __device__ void set(int i, Wide<T> value) { packs[i / N].values[i % N] = value; }
};

}  // namespace opbridge::library::inline OPBRIDGE_TARGET
