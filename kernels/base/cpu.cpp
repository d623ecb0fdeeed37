#include "kernels/base/cpu.h"

#include <sched.h>
#if defined(__x86_64__)
#include <cpuid.h>
#endif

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

CpuExtensions detected_extensions([[maybe_unused]] int level) {
#if defined(__x86_64__)
  // Older compilers have no names for these two.
  std::array<unsigned, 4> first{};
  std::array<unsigned, 4> second{};
  __get_cpuid_count(7, 0, first.data(), &first[1], &first[2], &first[3]);
  __get_cpuid_count(7, 1, second.data(), &second[1], &second[2], &second[3]);
  const bool has_amx = (first[3] >> 22 & 1) != 0;
  const bool has_avx_vnni = (second[0] >> 4 & 1) != 0;
  if (level == 3) return {.vnni = has_avx_vnni};
  if (level == 4) {
    return {__builtin_cpu_supports("avx512bf16") != 0, __builtin_cpu_supports("avx512vnni") != 0,
            has_amx};
  }
#endif
  return {};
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

CpuExtensions cpu_extensions(int level) {
  // Asking is slow in a virtual machine.
  static const std::array kByLevel{detected_extensions(3), detected_extensions(4)};
  return level < 3 || cpu_level() < detected_level() ? CpuExtensions() : kByLevel.at(level - 3);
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
