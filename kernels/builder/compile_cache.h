// Builds sources into a kernel module, once per cache and machine type.
//
// An entry is found by a key (build_key.h), and holds a module and an index of what that was made
// from (build_inputs.h). Both are checked at every use, and appear only by renaming, so builders
// may race or be killed. A hit needs no right to write.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "kernels/base/source.h"

namespace opbridge {

struct BuildRequest {
  struct Generated {
    /// The text of C++ files.
    std::vector<std::string> files;
    /// Stands for them in the key, so that it does not matter how the code is divided.
    std::string identity;
    /// The text of CUDA files.
    std::vector<std::string> cuda_files;
  };

  /// Files that end in .c, .cc, .cpp, .cxx or .cu.
  std::vector<std::filesystem::path> sources;
  /// The folder that holds `opbridge/` and `dlpack/`.
  std::filesystem::path kit_include;
  /// Each list follows the default flags, and so can override them.
  std::vector<std::string> flags;
  std::vector<std::string> cuda_flags;
  std::vector<std::string> link_flags;
  /// In place of `sources`. If a flag holds a relative path, the identity must name the folder.
  std::optional<Generated> generated;
  /// Builds CUDA as CPU code for the emulator. `cuda_flags` then go to the C++ compiler.
  bool emulates = false;
};

/// What `make` gave for `key`, in this process or an earlier one. A damaged entry is made again.
[[nodiscard]] std::string cached_bytes(const std::string& key,
                                       const std::function<std::string()>& make);

/// The module, open, since the cache may drop it at any time. Its name is its path there. Throws
/// Error, with the compiler's output, on failure.
[[nodiscard]] Source build_module(const BuildRequest& request);

}  // namespace opbridge
