// Which vector instructions, and how many processors, this process may use.
#pragma once

#include <cstddef>

namespace opbridge {

/// The highest x86-64 psABI level (1 to 4) that the processor runs, and 1 on other processors.
/// The environment variable OPBRIDGE_MAX_CPU_LEVEL, read once, can lower it.
[[nodiscard]] int cpu_level();

/// The instructions for narrow numbers, which belong to no level.
struct CpuExtensions {
  /// AVX512-BF16.
  bool bfloat16 = false;
  /// AVX512-VNNI at level 4, and AVX-VNNI at level 3.
  bool vnni = false;
  bool amx = false;
};

/// Those that the processor has for code of `level`. None if OPBRIDGE_MAX_CPU_LEVEL lowers its own.
[[nodiscard]] CpuExtensions cpu_extensions(int level = cpu_level());

/// OPBRIDGE_MAX_CPU_LEVEL, or 4 if that is not set.
[[nodiscard]] int allowed_cpu_level();

/// How many processors the calling thread's affinity mask allows.
[[nodiscard]] std::size_t usable_cores();

}  // namespace opbridge
