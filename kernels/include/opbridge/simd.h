// Portable vector code for CPU kernels, on the vector extensions of GCC and Clang. docs/simd.md
// is the manual.
//
//     namespace simd = opbridge::simd;
//     constexpr int kStep = simd::kLanes<float>;
//     int64_t i = 0;
//     for (; i + kStep <= n; i += kStep) simd::store(y + i, simd::exp(simd::load(x + i)));
//     simd::store(y + i, simd::exp(simd::load(x + i, n - i)), n - i);
//
// Generated kernels include this. To keep their builds short, no part of it may
// include a standard or intrinsics header.
#pragma once

#include <opbridge/simd/angles.h>
#include <opbridge/simd/arithmetic.h>
#include <opbridge/simd/division.h>
#include <opbridge/simd/math.h>
#include <opbridge/simd/memory.h>
#include <opbridge/simd/power.h>
#include <opbridge/simd/vec.h>
