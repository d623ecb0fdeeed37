#include "kernels/loader/cpu_needs.h"

#ifdef __x86_64__

#include <cpuid.h>

#include <algorithm>
#include <array>

#include "kernels/base/cpu.h"
#include "kernels/base/error.h"
#include "kernels/loader/x86_scan.h"

namespace opbridge {
namespace {

enum CpuidRegister { kEax, kEbx, kEcx, kEdx };

struct Extension {
  /// As <opbridge/detail/cpu_needs.h> writes it.
  std::string_view name;
  /// The x86-64 level that it belongs to or builds on.
  int level;
  /// Where cpuid reports it.
  unsigned leaf, subleaf;
  CpuidRegister place;
  int bit;
};

constexpr unsigned kAmdLeaf = 0x8000'0001;

// clang-format off
constexpr auto kExtensions = std::to_array<Extension>({
    {"sse3", 2, 1, 0, kEcx, 0},             {"ssse3", 2, 1, 0, kEcx, 9},
    {"sse4.1", 2, 1, 0, kEcx, 19},          {"sse4.2", 2, 1, 0, kEcx, 20},
    {"popcnt", 2, 1, 0, kEcx, 23},          {"sse4a", 2, kAmdLeaf, 0, kEcx, 6},
    {"gfni", 2, 7, 0, kEcx, 8},             {"movbe", 2, 1, 0, kEcx, 22},
    {"lzcnt", 2, kAmdLeaf, 0, kEcx, 5},
    {"avx", 3, 1, 0, kEcx, 28},             {"avx2", 3, 7, 0, kEbx, 5},
    {"fma", 3, 1, 0, kEcx, 12},             {"f16c", 3, 1, 0, kEcx, 29},
    {"bmi", 3, 7, 0, kEbx, 3},              {"bmi2", 3, 7, 0, kEbx, 8},
    {"fma4", 3, kAmdLeaf, 0, kEcx, 16},     {"xop", 3, kAmdLeaf, 0, kEcx, 11},
    {"vaes", 3, 7, 0, kEcx, 9},             {"vpclmulqdq", 3, 7, 0, kEcx, 10},
    {"avxvnni", 3, 7, 1, kEax, 4},
    {"avx512f", 4, 7, 0, kEbx, 16},         {"avx512bw", 4, 7, 0, kEbx, 30},
    {"avx512cd", 4, 7, 0, kEbx, 28},        {"avx512dq", 4, 7, 0, kEbx, 17},
    {"avx512vl", 4, 7, 0, kEbx, 31},        {"avx512ifma", 4, 7, 0, kEbx, 21},
    {"avx512vbmi", 4, 7, 0, kEcx, 1},       {"avx512vbmi2", 4, 7, 0, kEcx, 6},
    {"avx512vnni", 4, 7, 0, kEcx, 11},      {"avx512bitalg", 4, 7, 0, kEcx, 12},
    {"avx512vpopcntdq", 4, 7, 0, kEcx, 14}, {"avx512bf16", 4, 7, 1, kEax, 5},
    {"avx512fp16", 4, 7, 0, kEdx, 23},      {"amx-tile", 4, 7, 0, kEdx, 24},
});
// clang-format on

bool is_usable(const Extension& extension) {
  if (extension.level > allowed_cpu_level()) return false;
  // These also ask whether the system saves the wider registers.
  if (extension.name == "avx") return __builtin_cpu_supports("avx");
  if (extension.name == "avx512f") return __builtin_cpu_supports("avx512f");
  std::array<unsigned, 4> out{};
  __get_cpuid_count(extension.leaf, extension.subleaf, &out[kEax], &out[kEbx], &out[kEcx],
                    &out[kEdx]);
  return (out[extension.place] >> extension.bit & 1U) != 0;
}

/// Found once, since a virtual machine makes cpuid slow.
const std::vector<Extension>& missing_extensions() {
  static const auto& missing = *[] {
    auto* found = new std::vector<Extension>;
    std::ranges::remove_copy_if(kExtensions, std::back_inserter(*found), is_usable);
    return found;
  }();
  return missing;
}

/// The kit's modules hold a build for each level, and others may ask a library about the processor.
bool chooses_its_own_code(const ElfInfo& elf) {
  return elf.exports.contains("opbridge_entry") ||
         std::ranges::any_of(elf.imports, [](const ElfNeed& need) {
           return need.name == "getauxval" || need.name == "__x86_get_cpu_feature_leaf" ||
                  need.name.starts_with("__cpu_") || need.name.starts_with("cpuinfo_");
         });
}

int level_of_instructions(const LibraryImage& image) {
  int level = 1;
  for (const ElfSection& section : image.elf().sections) {
    if (!section.is_code) continue;
    const std::optional<int> needed = x86_level_of(image.bytes(section));
    if (!needed) return 1;
    level = std::max(level, *needed);
  }
  return level;
}

std::optional<std::string> unmet_listed_needs(const LibraryImage& image) {
  const ElfSection* list = image.elf().section(".opbridge.cpu");
  if (list == nullptr) return std::nullopt;
  // The first object's list counts. The linker takes the manifest's code from that one, and the
  // manifest says what builds for higher levels need.
  const std::string_view first = image.bytes(*list).substr(0, image.bytes(*list).find('\0'));
  std::vector<std::string_view> names;
  int level = 1;
  for (const Extension& extension : missing_extensions()) {
    if (first.find(concat(" ", extension.name, "=1")) == std::string::npos) continue;
    names.push_back(extension.name);
    level = std::max(level, extension.level);
  }
  if (names.empty()) return std::nullopt;
  if (level <= cpu_level()) return concat("it needs ", join(names), ", which this processor lacks");
  return concat("it needs x86-64-v", level, " (", join(names), "), but this processor is x86-64-v",
                cpu_level());
}

}  // namespace

std::optional<std::string> unmet_cpu_needs(const LibraryImage& image) {
  if (auto reason = unmet_listed_needs(image)) return reason;
  if (image.has_file() || cpu_level() == 4 || chooses_its_own_code(image.elf()))
    return std::nullopt;
  const int level = level_of_instructions(image);
  if (level <= cpu_level()) return std::nullopt;
  return concat("it needs x86-64-v", level, ", but this processor is x86-64-v", cpu_level());
}

}  // namespace opbridge

#else

std::optional<std::string> opbridge::unmet_cpu_needs(const LibraryImage& /*image*/) {
  return std::nullopt;
}

#endif
