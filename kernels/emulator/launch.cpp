// Launches, held against a device's limits.
#include <unwind.h>

#include <cstring>

#include "kernels/emulator/device.h"
#include "kernels/emulator/order.h"

namespace opbridge::emulator {
namespace {

std::uint64_t volume(dim3 size) { return std::uint64_t{size.x} * size.y * size.z; }

void check_size(const char* what, dim3 size, dim3 largest) {
  if (size.x == 0 || size.y == 0 || size.z == 0) {
    stop("a ", what, " of ", text_of(size), " is empty. Skip the launch");
  }
  if (size.x > largest.x || size.y > largest.y || size.z > largest.z) {
    stop("a ", what, " of ", text_of(size), " is past the limit of ", text_of(largest));
  }
}

void check_limits(const Launch& launch, const Configuration& asked,
                  std::size_t most_dynamic_bytes) {
  check_size("grid", asked.blocks, kLargestGrid);
  check_size("block", asked.threads, kLargestBlock);
  const unsigned most = std::min(launch.most_threads, kMostThreads);
  if (volume(asked.threads) > most) {
    stop("a block of ", volume(asked.threads), " threads is past the limit of ", most,
         most < kMostThreads ? " in its __launch_bounds__" : "");
  }
  if (asked.shared_bytes > most_dynamic_bytes) {
    stop(asked.shared_bytes, " bytes of dynamic shared memory are past the limit of ",
         most_dynamic_bytes, ". cudaFuncSetAttribute can raise it to ", kMostSharedBytes);
  }
  if (launch.parameter_bytes > kMostParameterBytes) {
    stop(launch.parameter_bytes, " bytes of parameters are past the limit of ",
         kMostParameterBytes);
  }
}

/// On the host, the name of a global variable means the host's copy, which no device can reach.
void check_addresses(const Launch& launch, Memory& memory) {
  for (std::size_t at = 0; at + sizeof(void*) <= launch.parameter_bytes; at += sizeof(void*)) {
    const char* word = nullptr;
    std::memcpy(&word, static_cast<const char*>(launch.parameters) + at, sizeof(word));
    const Region* region = memory.find_global(word, 1, false);
    const bool is_the_devices = region != nullptr && region->is_symbol();
    if (!is_the_devices && (word < launch.code_end || word >= launch.module_end)) continue;
    stop("an argument is the host's address of ",
         is_the_devices ? region->name : "a global variable or a literal",
         ". Name a __device__ variable in the kernel, or copy the values to a workspace");
  }
}

void run_blocks(Device& device, const Launch& launch, const void* function) {
  if (device.configurations.empty()) stop("it is called like a function. Launch it");
  const Configuration asked = device.configurations.back();
  device.configurations.pop_back();
  const auto allowed = device.allowed_shared_bytes.find(function);
  const bool has_asked = allowed != device.allowed_shared_bytes.end();
  check_limits(launch, asked, has_asked ? allowed->second : kDefaultSharedBytes);
  check_addresses(launch, device.memory);
  device.memory.start_launch(asked.shared_bytes, has_asked ? kMostSharedBytes : kDefaultSharedBytes,
                             poison_for(launch.kernel->launches - 1));
  device.clock.start_launch();

  const dim3 grid = asked.blocks;
  Block block(launch, asked.threads, grid, device.memory, device.clock);
  Order order(launch.kernel->launches, volume(grid));
  for (std::uint64_t left = volume(grid); left != 0; --left) {
    const std::uint64_t at = order.next();
    block.run(make_uint3(at % grid.x, at / grid.x % grid.y, at / grid.x / grid.y));
  }
}

}  // namespace

void configure(dim3 blocks, dim3 threads, std::size_t shared_bytes, void* /*stream*/) {
  on_host("launches a kernel", [&](Device& device) {
    device.configurations.push_back({blocks, threads, shared_bytes});
  });
}

void run_grid(const Launch& launch) {
  const void* function = _Unwind_FindEnclosingFunction(__builtin_return_address(0));
  on_host("launches a kernel", [&](Device& device) {
    ++launch.kernel->launches;
    try {
      run_blocks(device, launch, function);
    } catch (const Fault& error) {
      stop("in ", launch.kernel->name, " (", text_of(launch.kernel->place), "), ", error.what());
    }
  });
}

void allow_shared_bytes(const void* function, int bytes) {
  on_host("calls cudaFuncSetAttribute", [&](Device& device) {
    if (static_cast<std::size_t>(bytes) > kMostSharedBytes) {
      stop("cudaFuncSetAttribute asks for ", bytes, " bytes of shared memory, which is past the ",
           "limit of ", kMostSharedBytes);
    }
    device.allowed_shared_bytes[function] = bytes;
  });
}

}  // namespace opbridge::emulator
