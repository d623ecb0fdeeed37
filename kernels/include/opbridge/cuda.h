// Launching CUDA kernels from an op, and a few helpers for the device. For sources that nvcc
// builds.
//
//     template <class T>
//     __global__ void negate_kernel(opbridge::In<T, 1> x, opbridge::Out<T, 1> y) {
//       const int64_t i = opbridge::cuda::thread_index();
//       if (i < x.numel()) y[i] = -x[i];
//     }
//     template <class T>
//     void negate(opbridge::Context context, opbridge::In<T, 1> x, opbridge::Out<T, 1> y) {
//       opbridge::cuda::launch(context, negate_kernel<T>, opbridge::cuda::cover(x.numel()), x, y);
//     }
//     OPBRIDGE_EXPORT_CUDA(negate, "(x: T[...]) -> (y: T[...])", float, opbridge::BFloat16);
#pragma once

#include <cuda_runtime.h>
#include <opbridge/kernel.h>

#include <type_traits>

namespace opbridge {
inline namespace OPBRIDGE_TARGET {
namespace cuda {

inline constexpr int kWarpSize = 32;

/// Fails the call, with CUDA's own explanation, unless `status` is success.
inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  // Otherwise the module's next cudaGetLastError would report it again.
  static_cast<void>(cudaGetLastError());
  fail("CUDA error: %s", cudaGetErrorString(status));
}

struct Grid {
  int64_t blocks;
  dim3 threads;
  size_t shared_bytes = 0;
};

/// The same, with blocks along two or three axes, as in `{{columns, rows}, {16, 16}}`.
struct Grid3 {
  /// No single number converts to it, which is how `launch` tells the two kinds of grid apart.
  struct Blocks {
    int64_t x, y, z;

    Blocks(int64_t x, int64_t y, int64_t z = 1) : x(x), y(y), z(z) {}
    template <class Dim3, class = std::enable_if_t<std::is_same_v<Dim3, dim3>>>
    Blocks(Dim3 counts) : Blocks(counts.x, counts.y, counts.z) {}
  };

  Blocks blocks;
  dim3 threads;
  size_t shared_bytes = 0;
};

/// At least `count` threads. Kernels hold `thread_index()` against `count` themselves.
inline Grid cover(int64_t count, unsigned threads = 256) {
  return {(count + threads - 1) / threads, threads};
}

/// Queues `kernel` on the caller's stream without waiting, and fails the call if CUDA refuses.
/// A grid of no blocks does nothing.
template <class... Parameters, class... Arguments>
void launch(Context context, void (*kernel)(Parameters...), Grid3 grid,
            const Arguments&... arguments) {
  const auto [x, y, z] = grid.blocks;
  if (x == 0 || y == 0 || z == 0) return;
  if (x < 0 || y < 0 || z < 0 || x > INT32_MAX || y > UINT16_MAX || z > UINT16_MAX) {
    fail(
        "a CUDA grid cannot have %lld x %lld x %lld blocks. The limit is 2147483647 x 65535 x "
        "65535",
        0LL + x, 0LL + y, 0LL + z);
  }
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(x, y, z);
  config.blockDim = grid.threads;
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = static_cast<cudaStream_t>(context.stream());
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

template <class... Parameters, class... Arguments>
void launch(Context context, void (*kernel)(Parameters...), Grid grid,
            const Arguments&... arguments) {
  cuda::launch(context, kernel, Grid3{{grid.blocks, 1}, grid.threads, grid.shared_bytes},
               arguments...);
}

/// This thread's number along x in the whole grid, without 32-bit overflow.
__device__ inline int64_t thread_index() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

/// N elements that move in one instruction, 16 bytes by default. Its address must be a multiple of
/// its size.
template <class T, int N = 16 / sizeof(T)>
struct alignas(N * sizeof(T)) Pack {
  static constexpr int kSize = N;
  T values[N];

  __device__ static Pack load(const T* from) { return *reinterpret_cast<const Pack*>(from); }
  __device__ void store(T* to) const { *reinterpret_cast<Pack*>(to) = *this; }

  OPBRIDGE_HOST_DEVICE static bool is_aligned(const T* address) {
    return reinterpret_cast<uintptr_t>(address) % sizeof(Pack) == 0;
  }
};

/// Combines `value` over the threads that share threadIdx.y, in a fixed order, and gives each the
/// result. `combine` must be commutative. The whole block must call it. The block must be made of
/// whole warps, with blockDim.z 1, and blockDim.x a power of two or a multiple of kWarpSize.
template <class T, class Combine>
__device__ T block_reduce(T value, Combine combine) {
#pragma unroll
  for (unsigned distance = 1; distance < kWarpSize; distance *= 2) {
    if (distance < blockDim.x) value = combine(value, __shfl_xor_sync(~0U, value, distance));
  }
  if (blockDim.x <= kWarpSize) return value;

  __shared__ T by_warp[kWarpSize];
  const unsigned warps = blockDim.x / kWarpSize;
  T* ours = by_warp + threadIdx.y * warps;
  __syncthreads();  // An earlier call may still be reading.
  if (threadIdx.x % kWarpSize == 0) ours[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  value = ours[0];
#pragma unroll 4
  for (unsigned warp = 1; warp < warps; ++warp) value = combine(value, ours[warp]);
  return value;
}

template <class T>
__device__ T block_sum(T value) {
  return block_reduce(value, [](T a, T b) { return a + b; });
}

}  // namespace cuda
}  // namespace OPBRIDGE_TARGET
}  // namespace opbridge
