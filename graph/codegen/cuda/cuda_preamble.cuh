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
FUNCTION(sin, sin)
FUNCTION(cos, cos)

#define FUNCTION_OF_TWO(name)                                     \
  INLINE float name(float a, float b) { return ::name##f(a, b); } \
  INLINE double name(double a, double b) { return ::name(a, b); }

FUNCTION_OF_TWO(atan2)
FUNCTION_OF_TWO(fmod)
FUNCTION_OF_TWO(pow)

/// The rest of these are for integers. A divisor of 0 gives some number, as it does in PyTorch.
template <class T>
INLINE T quotient(T a, T b) {
  return b == -1 ? static_cast<T>(0UL - a) : a / (b == 0 ? 1 : b);
}

template <class T>
INLINE T fmod(T a, T b) {
  return b == 0 || b == -1 ? 0 : a % b;
}

template <class T>
INLINE T pow(T base, T exponent) {
  if (exponent < 0) return base == 1 || base == -1 ? (exponent % 2 == 0 ? 1 : base) : 0;
  unsigned long result = 1;
  for (unsigned long factor = base; exponent != 0; exponent /= 2, factor *= factor) {
    if (exponent % 2 != 0) result *= factor;
  }
  return static_cast<T>(result);
}

/// An index from the data, as a position on an axis.
template <bool FromEitherEnd>
INLINE long position(long index, long extent) {
  const long at = FromEitherEnd && index < 0 ? index + extent : index;
  const bool index_is_in_range = at >= 0 && at < extent;
  assert(index_is_in_range);
  return index_is_in_range ? at : 0;
}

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

/// Each gives the total of a team, whose threads differ only in that index. The whole block, which
/// has at most `Threads`, must call.
template <Fold Kind, int Threads, class T>
INLINE T total_along_x(T value, int team, int /*teams*/) {
#pragma unroll
  for (int gap = 16; gap > 0; gap /= 2) {
    if (gap < team) value = fold<Kind>(value, __shfl_xor_sync(~0U, value, gap));
  }
  if (team > 32) {
    __shared__ T warps[Threads / 32];
    T* const own = warps + threadIdx.y * (team / 32);
    if (threadIdx.x % 32 == 0) own[threadIdx.x / 32] = value;
    __syncthreads();
    value = own[0];
    for (int warp = 1; warp < team / 32; ++warp) value = fold<Kind>(value, own[warp]);
    __syncthreads();
  }
  return value;
}

template <Fold Kind, int Threads, class T>
INLINE T total_along_y(T value, int team, int teams) {
  if (team > 1) {
    __shared__ T all[Threads];
    T* const own = all + threadIdx.y * teams + threadIdx.x;
    *own = value;
    __syncthreads();
    for (int gap = team / 2; gap > 0; gap /= 2) {
      if (threadIdx.y < gap) *own = value = fold<Kind>(value, own[gap * teams]);
      __syncthreads();
    }
    value = all[threadIdx.x];
    __syncthreads();
  }
  return value;
}

}  // namespace fused
