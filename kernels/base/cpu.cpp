#include "kernels/base/cpu.h"

#include <algorithm>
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

int allowed_level() {
  const char* setting = std::getenv("OPBRIDGE_MAX_CPU_LEVEL");
  const std::string_view text = setting == nullptr || *setting == '\0' ? "4" : setting;
  if (text.size() != 1 || text[0] < '1' || text[0] > '4') {
    refuse("OPBRIDGE_MAX_CPU_LEVEL is '", text, "'. Set it to 1, 2, 3 or 4, or unset it.");
  }
  return text[0] - '0';
}

}  // namespace

int cpu_level() {
  static const int level = std::min(detected_level(), allowed_level());
  return level;
}

}  // namespace opbridge
