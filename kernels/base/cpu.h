// Which vector instructions this process may use.
#pragma once

namespace opbridge {

/// The highest x86-64 psABI level (1 to 4) that the processor runs, and 1 on other processors.
/// The environment variable OPBRIDGE_MAX_CPU_LEVEL, read once, can lower it.
[[nodiscard]] int cpu_level();

}  // namespace opbridge
