// CUDA's keywords and built-in variables, and what the builder turns its other syntax into.
#pragma once

#include <opbridge/emulator/runtime.h>

// The builder rewrites these after preprocessing.
#define __global__ __global__
#define __device__ __device__
#define __constant__ __constant__
#define __shared__ __shared__
#define __launch_bounds__ __launch_bounds__

extern "C" const opbridge::emulator::Position opbridge_emulator_position;
static constexpr const uint3& threadIdx = opbridge_emulator_position.thread;
static constexpr const uint3& blockIdx = opbridge_emulator_position.block;
static constexpr const dim3& blockDim = opbridge_emulator_position.block_size;
static constexpr const dim3& gridDim = opbridge_emulator_position.grid_size;
inline constexpr int warpSize = opbridge::emulator::kWarpSize;

/// The linker puts these at the module's start, after its code, and at its end.
extern "C" [[gnu::visibility("hidden")]] const char __ehdr_start[];
extern "C" [[gnu::visibility("hidden")]] const char __etext[];
extern "C" [[gnu::visibility("hidden")]] const char _end[];

namespace opbridge::emulator {

/// Every kernel of this module, whether it has run or not, linked by `next`.
[[gnu::visibility("hidden")]] inline const Kernel* first_kernel = nullptr;

template <class Describe>
struct Listed : Kernel {
  Listed() : Kernel(Describe()()) {
    next = first_kernel;
    first_kernel = this;
  }
};

template <class Describe>
inline Listed<Describe> kernel_of;

constexpr unsigned most_threads(unsigned bound = kMostThreads, unsigned /*blocks*/ = 0,
                                unsigned /*clusters*/ = 0) {
  return bound;
}

/// The whole body of a `__global__` function. `thread` has captured the parameters.
template <class Describe, class Thread>
[[gnu::always_inline]] inline void launch(Describe, unsigned most_threads, const Thread& thread) {
  const auto body = [](const void* captured) {
    // As on a device, each thread gets the bytes, and no constructor or destructor runs.
    struct alignas(Thread) Bytes {
      unsigned char all[sizeof(Thread)];
    } own = *static_cast<const Bytes*>(captured);
    reinterpret_cast<Thread&>(own)();
  };
  run_grid({&kernel_of<Describe>, most_threads, body, &thread, sizeof(thread), __ehdr_start,
            __etext, _end});
}

struct Storage {
  void* data;
  ~Storage() { free_global(data); }
};

/// In each of these, `Tag` is a type of the declaration's own.
template <class T, class Tag>
T& global_variable(const char* name, T& first, bool is_constant, Tag) {
  static const Storage storage{allocate_variable(name, &first, sizeof(T), alignof(T), is_constant)};
  return *static_cast<T*>(storage.data);
}

template <class T, class Tag>
T& static_shared(const char* name, size_t alignment, Tag) {
  static const Storage storage{allocate_shared(name, sizeof(T), alignment)};
  return *static_cast<T*>(storage.data);
}

template <class T, class Tag>
T& extern_shared(const char* /*name*/, size_t /*alignment*/, Tag) {
  return *static_cast<T*>(dynamic_shared());
}

}  // namespace opbridge::emulator
