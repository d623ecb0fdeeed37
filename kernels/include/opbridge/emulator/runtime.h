// What an emulated module asks of libopbridge_emulator.so. Not for direct use.
//
// A function that finds a fault throws on the host. In device code it ends the launch, which
// throws.
#pragma once

#include <opbridge/abi.h>
#include <opbridge/emulator/vectors.h>

#pragma GCC visibility push(default)

namespace opbridge::manifest_detail {
struct VariantRecord;
}

namespace opbridge::emulator {

/// The limits of compute capability 9.0.
inline constexpr unsigned kWarpSize = 32;
inline constexpr unsigned kMostThreads = 1024;
inline constexpr dim3 kLargestBlock{1024, 1024, 64};
inline constexpr dim3 kLargestGrid{INT32_MAX, 65535, 65535};
inline constexpr size_t kDefaultSharedBytes = 48 * 1024;
inline constexpr size_t kMostSharedBytes = 227 * 1024;
inline constexpr size_t kMostParameterBytes = 32764;
/// Few, so that a block which loops over its share of the work does so at small sizes.
inline constexpr int kMultiprocessors = 4;

struct Place {
  const char* file;
  unsigned line;
  unsigned column = 0;
};

/// One `__global__` function, or one instance of a template.
struct Kernel {
  const char* name;
  Place place;
  /// Has the template's arguments.
  const char* signature;
  uint64_t launches = 0;
  const Kernel* next = nullptr;
};

struct Position {
  uint3 thread;
  uint3 block;
  dim3 block_size;
  dim3 grid_size;
};

struct Launch {
  Kernel* kernel;
  /// From `__launch_bounds__`.
  unsigned most_threads;
  /// Runs one thread, on its own copy of the parameters.
  void (*body)(const void* parameters);
  const void* parameters;
  size_t parameter_bytes;
  /// The module holds literals and constants. The host's variables come after its code.
  const char* module_begin;
  const char* code_end;
  const char* module_end;
};

/// Runs an exported host function. Its tensors and workspaces are the device's memory meanwhile.
int run_host_function(const manifest_detail::VariantRecord& variant, OpbridgeValue* values,
                      int* codes, int count, OpbridgeContext* host) noexcept;

/// What stands between <<< and >>>. It serves the next `run_grid`.
void configure(dim3 blocks, dim3 threads, size_t shared_bytes = 0, void* stream = nullptr);
/// The `__global__` function itself must be the caller, since that is how it is recognised.
void run_grid(const Launch& launch);
void allow_shared_bytes(const void* function, int bytes);

void* allocate_global(size_t bytes);
void* allocate_variable(const char* name, const volatile void* first, size_t bytes,
                        size_t alignment, bool is_constant);
void* allocate_shared(const char* name, size_t bytes, size_t alignment);
/// For any of the three.
void free_global(void* data) noexcept;
void* dynamic_shared();

/// Whose memory an address is said to be. A symbol is a `__device__` or `__constant__` variable.
enum class Side { kEither, kDevice, kSymbol };
void copy(void* to, Side to_side, const void* from, Side from_side, size_t bytes);
void fill(void* to, int byte, size_t bytes);

/// `reason` says what the thread, or the host code, does.
[[noreturn]] void fault(const char* reason);
void fail_if_on_device(const char* message);

/// Waits for the whole block, and counts the threads whose `vote` is true.
unsigned meet_block(bool vote, Place place);

struct Lanes {
  /// A bit for each lane that took part. The other values are poison.
  unsigned present;
  unsigned own;
  uint64_t values[kWarpSize];
};

/// Waits for the lanes in `mask`, and gives each one's value.
void meet_warp(const char* function, unsigned mask, uint64_t value, Place place, Lanes& lanes);

void fence();

/// Precede an atomic operation. Kernels rightly read a word before they exchange it, but not while
/// others add to it.
void before_accumulating(const void* address, size_t bytes);
void before_exchanging(const void* address, size_t bytes);

}  // namespace opbridge::emulator

#pragma GCC visibility pop
