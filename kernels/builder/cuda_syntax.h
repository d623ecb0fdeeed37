// Turns the syntax that CUDA adds to C++ into calls to <opbridge/emulator/language.h>.
//
// A kernel becomes a function that launches its own body, so pointers to kernels, overloads and
// deduced template arguments work as they do with nvcc:
//
//     __global__ void k(int n) { BODY }     void k(int n) { launch(..., [=]() mutable { BODY }); }
//     k<<<grid, block>>>(n)                 (configure(grid, block), k(n))
//     __shared__ float s[32];               struct S { float s[32]; };
//                                           static auto& s = static_shared<decltype(S::s)>(...);
//     __device__ int n = 1;                 static int n_first = 1;
//                                           static auto& n = global_variable("n", n_first, ...);
#pragma once

#include <string>
#include <string_view>

namespace opbridge {

/// Every line keeps its number. Throws Error, with the file and line, for what is not emulated.
[[nodiscard]] std::string without_cuda_syntax(std::string_view preprocessed);

}  // namespace opbridge
