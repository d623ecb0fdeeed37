// What the current translation unit is being compiled for. Includes nothing.
#pragma once

// The x86-64 psABI level that this code may need: 1 is any x86-64, 3 adds AVX2 and FMA, 4 adds
// AVX-512. Other processors have level 1 only.
#if defined(__AVX512F__)
#define OPBRIDGE_CPU_LEVEL 4
#elif defined(__AVX__)
#define OPBRIDGE_CPU_LEVEL 3
#elif defined(__SSE3__)
#define OPBRIDGE_CPU_LEVEL 2
#else
#define OPBRIDGE_CPU_LEVEL 1
#endif

// __CUDA_ARCH__ while device code is compiled for a real GPU, and else 0.
#if defined(__CUDA_ARCH__) && !defined(OPBRIDGE_EMULATE)
#define OPBRIDGE_GPU_ARCH __CUDA_ARCH__
#else
#define OPBRIDGE_GPU_ARCH 0
#endif

#define OPBRIDGE_PASTE_TOKENS(a, b) a##b
#define OPBRIDGE_PASTE(a, b) OPBRIDGE_PASTE_TOKENS(a, b)

// The kit lives in an inline namespace named after the target. A kernel takes the kit's types, so
// its CUDA, AVX2 and baseline builds get different linker names and are never merged.
#if defined(__CUDACC__)
#define OPBRIDGE_TARGET cuda_target
#define OPBRIDGE_HOST_DEVICE __host__ __device__
#else
#define OPBRIDGE_TARGET OPBRIDGE_PASTE(cpu_level_, OPBRIDGE_CPU_LEVEL)
#define OPBRIDGE_HOST_DEVICE
#endif
