// What generated CUDA kernels are made of. NVRTC gets this text before each, so it includes
// nothing.
//
// Every value is a float, double, int or long. A bool is an int, 0 or 1.
#define INLINE __device__ __forceinline__

namespace fused {

struct Half {
  unsigned short bits;
};

struct BFloat16 {
  unsigned short bits;
};

template <class T>
INLINE auto widen(T value) {
  return +value;
}

INLINE float widen(Half value) {
#ifdef __CUDA_ARCH__
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
#else
  return __builtin_bit_cast(_Float16, value);
#endif
}

INLINE float widen(BFloat16 value) { return __uint_as_float(unsigned{value.bits} << 16); }

template <class T, class From>
INLINE void put(T& to, From value) {
  if constexpr (sizeof(T) < sizeof(int)) {
    to = static_cast<T>(static_cast<int>(value));
  } else {
    to = static_cast<T>(value);
  }
}

template <class From>
INLINE void put(Half& to, From value) {
#ifdef __CUDA_ARCH__
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to.bits) : "f"(static_cast<float>(value)));
#else
  to = __builtin_bit_cast(Half, static_cast<_Float16>(static_cast<float>(value)));
#endif
}

template <class From>
INLINE void put(BFloat16& to, From value) {
  const auto real = static_cast<float>(value);
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(to.bits) : "f"(real));
#else
  const unsigned bits = __float_as_uint(real);
  to.bits = real != real ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

/// Rounds or wraps to a value that `To` can hold.
template <class To, class From>
INLINE auto cast(From value) {
  To narrow;
  put(narrow, value);
  return widen(narrow);
}

template <class From>
INLINE int truth(From value) {
  return value != 0;
}

INLINE double real_from_bits(long bits) { return __longlong_as_double(bits); }

#define FUNCTION(name, cuda_name)                          \
  INLINE float name(float x) { return ::cuda_name##f(x); } \
  INLINE double name(double x) { return ::cuda_name(x); }

FUNCTION(abs, fabs)
FUNCTION(floor, floor)
FUNCTION(ceil, ceil)
FUNCTION(trunc, trunc)
FUNCTION(round, rint)
FUNCTION(sqrt, sqrt)
FUNCTION(exp, exp)
FUNCTION(expm1, expm1)
FUNCTION(log, log)
FUNCTION(log2, log2)
FUNCTION(log10, log10)
FUNCTION(log1p, log1p)
FUNCTION(tanh, tanh)
FUNCTION(erf, erf)

template <class T>
INLINE T abs(T x) {
  return x < 0 ? static_cast<T>(0UL - x) : x;
}

template <class T>
INLINE T sigmoid(T x) {
  return 1 / (1 + exp(-x));
}

/// Both keep NaN.
template <class T>
INLINE T maximum(T a, T b) {
  return a != a || a > b ? a : b;
}

template <class T>
INLINE T minimum(T a, T b) {
  return a != a || a < b ? a : b;
}

/// N neighbours along the last axis, which move in 16-byte pieces where their address allows.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T at[N];
};

template <class T, int N>
INLINE bool is_whole(const T* address, long stride, int count) {
  return N == 1 || (stride == 1 && count == N &&
                    reinterpret_cast<unsigned long>(address) % alignof(Pack<T, N>) == 0);
}

/// Only the first `count` exist.
template <int N, class T>
INLINE Pack<T, N> load(const T* from, long stride, int count) {
  if (is_whole<T, N>(from, stride, count)) return *reinterpret_cast<const Pack<T, N>*>(from);
  Pack<T, N> pack;
#pragma unroll
  for (int lane = 0; lane < N; ++lane) pack.at[lane] = from[lane < count ? lane * stride : 0];
  return pack;
}

template <int N, class T>
INLINE void store(T* to, long stride, int count, const Pack<T, N>& pack) {
  if (is_whole<T, N>(to, stride, count)) {
    *reinterpret_cast<Pack<T, N>*>(to) = pack;
    return;
  }
#pragma unroll
  for (int lane = 0; lane < N; ++lane) {
    if (lane < count) to[lane * stride] = pack.at[lane];
  }
}

template <int Depth, class T>
INLINE T dot(const T* x, long x_step, const T* y, long y_step) {
  constexpr int kChains = Depth % 4 == 0 ? 4 : 1;
  T sums[kChains] = {};
#pragma unroll 16
  for (int k = 0; k < Depth; k += kChains) {
    const auto left = load<kChains>(x + k * x_step, x_step, kChains);
    const auto right = load<kChains>(y + k * y_step, y_step, kChains);
#pragma unroll
    for (int chain = 0; chain < kChains; ++chain) {
      sums[chain] = ::fma(left.at[chain], right.at[chain], sums[chain]);
    }
  }
#pragma unroll
  for (int chain = 1; chain < kChains; ++chain) sums[0] += sums[chain];
  return sums[0];
}

enum Fold { kSum, kProduct, kMax, kMin };

template <Fold Kind, class T>
INLINE T fold(T a, T b) {
  return Kind == kSum       ? a + b
         : Kind == kProduct ? a * b
         : Kind == kMax     ? maximum(a, b)
                            : minimum(a, b);
}

/// Each gives the total of the threads that differ only in that index. The whole block must call.
template <Fold Kind, int X, int Y, class T>
INLINE T total_along_x(T value) {
#pragma unroll
  for (int gap = (X < 32 ? X : 32) / 2; gap > 0; gap /= 2) {
    value = fold<Kind>(value, __shfl_xor_sync(~0U, value, gap));
  }
  if constexpr (X > 32) {
    __shared__ T warps[Y][X / 32];
    if (threadIdx.x % 32 == 0) warps[threadIdx.y][threadIdx.x / 32] = value;
    __syncthreads();
    value = warps[threadIdx.y][0];
#pragma unroll
    for (int warp = 1; warp < X / 32; ++warp) value = fold<Kind>(value, warps[threadIdx.y][warp]);
    __syncthreads();
  }
  return value;
}

template <Fold Kind, int X, int Y, class T>
INLINE T total_along_y(T value) {
  if constexpr (Y > 1) {
    __shared__ T all[Y][X];
    all[threadIdx.y][threadIdx.x] = value;
    __syncthreads();
#pragma unroll
    for (int gap = Y / 2; gap > 0; gap /= 2) {
      if (threadIdx.y < gap) {
        all[threadIdx.y][threadIdx.x] = value =
            fold<Kind>(value, all[threadIdx.y + gap][threadIdx.x]);
      }
      __syncthreads();
    }
    value = all[0][threadIdx.x];
    __syncthreads();
  }
  return value;
}

}  // namespace fused
