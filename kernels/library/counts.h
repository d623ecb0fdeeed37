// Arithmetic on element counts, for host and device.
#pragma once

#include <opbridge/target.h>

#include <cstdint>

namespace opbridge::library::inline OPBRIDGE_TARGET {

OPBRIDGE_HOST_DEVICE constexpr int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
OPBRIDGE_HOST_DEVICE constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace opbridge::library::inline OPBRIDGE_TARGET
