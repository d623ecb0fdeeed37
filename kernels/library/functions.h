// What a formula may call, whether its numbers are vectors on the CPU or scalars on CUDA.
#pragma once

#include <opbridge/kernel.h>

#include <cmath>

#if defined(__CUDACC__)
#define OPBRIDGE_FORMULA __device__
#else
#define OPBRIDGE_FORMULA
#include <opbridge/simd.h>
#endif

namespace opbridge::library::inline OPBRIDGE_TARGET {

#if defined(__CUDACC__)
__device__ inline float sigmoid(float x) { return __fdividef(1, 1 + expf(-x)); }
__device__ inline double sigmoid(double x) { return 1 / (1 + exp(-x)); }

template <class W>
__device__ W maximum(W a, W b) {
  return a > b || isnan(a) ? a : b;
}
#else
using simd::maximum;
using simd::sigmoid;
using simd::sqrt;
using simd::tanh;
#endif

}  // namespace opbridge::library::inline OPBRIDGE_TARGET
