#include "kernels/base/cpu.h"

#include <sched.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <string_view>

#include "kernels/base/error.h"

namespace opbridge {
namespace {

int detected_level() {
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("sse4.2") || !__builtin_cpu_supports("popcnt")) return 1;
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") ||
      !__builtin_cpu_supports("bmi2")) {
    return 2;
  }
  const bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512cd") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return avx512 ? 4 : 3;
#else
  return 1;
#endif
}

int level_setting() {
  const char* setting = std::getenv("OPBRIDGE_MAX_CPU_LEVEL");
  const std::string_view text = setting == nullptr || *setting == '\0' ? "4" : setting;
  if (text.size() != 1 || text[0] < '1' || text[0] > '4') {
    refuse("OPBRIDGE_MAX_CPU_LEVEL is '", text, "'. Set it to 1, 2, 3 or 4, or unset it.");
  }
  return text[0] - '0';
}

}  // namespace

int cpu_level() {
  static const int level = std::min(detected_level(), allowed_cpu_level());
  return level;
}

int allowed_cpu_level() {
  static const int level = level_setting();
  return level;
}

std::size_t usable_cores() {
  std::array<cpu_set_t, 16> mask{};  // One set holds only 1024 processors.
  if (sched_getaffinity(0, sizeof(mask), mask.data()) != 0) return 1;
  return static_cast<std::size_t>(CPU_COUNT_S(sizeof(mask), mask.data()));
}

}  // namespace opbridge
