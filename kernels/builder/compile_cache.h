// Builds sources into a kernel module, once per user and machine type.
//
// An entry is keyed by the sources' paths and text, the flags, the compilers and the CPU level, and
// records the headers that were read. Processes that want the same entry take turns under a lock
// that the system drops when its holder dies, and an entry appears only by renaming.
#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

namespace opbridge {

struct BuildRequest {
  /// Files that end in .c, .cc, .cpp, .cxx or .cu.
  std::vector<std::filesystem::path> sources;
  /// The folder that holds `opbridge/` and `dlpack/`.
  std::filesystem::path kit_include;
  /// Each list follows the default flags, and so can override them.
  std::vector<std::string> flags;
  std::vector<std::string> cuda_flags;
  std::vector<std::string> link_flags;
  /// Whether a flag may hold a relative path, which makes the working directory part of the key.
  bool has_relative_flags = true;
};

/// $OPBRIDGE_CACHE_DIR, or else opbridge in $XDG_CACHE_HOME or ~/.cache.
[[nodiscard]] std::filesystem::path cache_folder();

/// A C++ file in the cache that holds `text`, and is named after it.
[[nodiscard]] std::filesystem::path cached_source(const std::string& text);

/// What `make` gave for `key`, in this process or an earlier one. A damaged entry is made again.
[[nodiscard]] std::string cached_bytes(const std::string& key,
                                       const std::function<std::string()>& make);

/// Returns the module's path in the cache. Throws Error, with the compiler's output, on failure.
[[nodiscard]] std::filesystem::path build_module(const BuildRequest& request);

}  // namespace opbridge
