// Stands in for the toolkit's header. As with nvcc, every .cu file includes it first.
#pragma once

#ifdef __CUDACC__

#ifdef __clang__
#error "emulate=True needs g++, since clang does not report copies of vectors. Set CXX=g++."
#endif

// The compiler reports no access that the C library makes, so the emulator has its own of these.
#define memcpy opbridge_emulator_memcpy
#define memset opbridge_emulator_memset
#define __assert_fail opbridge_emulator_assert_fail

#define __CUDACC_VER_MAJOR__ 13
#define __CUDACC_VER_MINOR__ 0

#include <assert.h>
#include <limits.h>
#include <opbridge/emulator/atomics.h>
#include <opbridge/emulator/collectives.h>
#include <opbridge/emulator/intrinsics.h>
#include <opbridge/emulator/language.h>
#include <stdio.h>
#include <string.h>

#else
#define __global__
#define __device__
#define __constant__
#define __launch_bounds__(...)
#endif

#define __host__
#define __grid_constant__
#define __forceinline__ inline
#define __align__(bytes) __attribute__((aligned(bytes)))
#define CUDART_VERSION 13000
#define CUDA_VERSION 13000

#include <opbridge/emulator/host.h>
