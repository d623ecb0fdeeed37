// A module's description of itself. docs/kernel-abi.md has the format.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "kernels/signature/signature.h"

namespace opbridge {

struct Manifest {
  /// A kernel that is reached through `opbridge_entry`.
  struct Variant {
    std::string symbol;
    int entry = 0;
    int cpu_level = 1;
  };

  std::vector<Signature> ops;
  std::vector<Variant> variants;
};

/// Throws Error, naming `module_name`, if the text is malformed, is for a newer ABI, or describes a
/// kernel whose parameters disagree with its signature.
[[nodiscard]] Manifest parse_manifest(std::string_view text, const std::string& module_name);

}  // namespace opbridge
