// Lets a C++ compiler build generated CUDA kernels, and runs them: block after block, with a
// block's threads taking turns from one barrier to the next.
#include <math.h>
#include <string.h>
#include <ucontext.h>

#include <utility>

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static
#define assert(condition) (has_failed |= !(condition))

struct Index {
  unsigned x, y;
};

static Index gridDim, blockDim, blockIdx, threadIdx;
static ucontext_t scheduler, threads[1024];
static bool has_returned[1024];
static bool has_failed;

static unsigned thread_number() { return threadIdx.y * blockDim.x + threadIdx.x; }

static float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
static unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
static double __longlong_as_double(long bits) { return __builtin_bit_cast(double, bits); }

static void __syncthreads() { swapcontext(&threads[thread_number()], &scheduler); }

template <class T>
static T __shfl_xor_sync(unsigned, T value, int gap) {
  static T lanes[1024];
  lanes[thread_number()] = value;
  __syncthreads();
  value = lanes[thread_number() ^ gap];
  __syncthreads();
  return value;
}

static void (*kernel_body)();
static const long* kernel_arguments;

static void run_thread() {
  kernel_body();
  has_returned[thread_number()] = true;
}

static void run_block(bool has_barriers) {
  static char stacks[1024][1 << 15];
  const unsigned count = blockDim.x * blockDim.y;
  for (unsigned at = 0; has_barriers && at < count; ++at) {
    if (threads[at].uc_link == nullptr) getcontext(&threads[at]);
    threads[at].uc_stack = {stacks[at], 0, sizeof(stacks[at])};
    threads[at].uc_link = &scheduler;
    makecontext(&threads[at], run_thread, 0);
  }
  memset(has_returned, 0, count);
  while (memchr(has_returned, 0, count) != nullptr) {
    for (unsigned at = 0; at < count; ++at) {
      threadIdx = {at % blockDim.x, at / blockDim.x};
      if (!has_returned[at])
        has_barriers ? void(swapcontext(&scheduler, &threads[at])) : run_thread();
    }
  }
}

template <class... Parameters>
static void call(void (*kernel)(Parameters...)) {
  [&]<size_t... At>(std::index_sequence<At...>) {
    kernel((Parameters)kernel_arguments[At]...);
  }(std::index_sequence_for<Parameters...>());
}

/// `grid` is the blocks along x and y, and then the threads. Gives 1 if an assertion failed.
extern "C" int launch(void (*body)(), const long* arguments, const unsigned* grid,
                      bool has_barriers) {
  kernel_body = body;
  kernel_arguments = arguments;
  gridDim = {grid[0], grid[1]};
  blockDim = {grid[2], grid[3]};
  for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y) {
    for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) run_block(has_barriers);
  }
  return std::exchange(has_failed, false);
}
