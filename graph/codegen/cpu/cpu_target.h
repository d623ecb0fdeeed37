// Kernels for the CPU: C++ that the system's compiler builds into one shared library.
#pragma once

#include <filesystem>
#include <memory>

#include "graph/codegen/target.h"

namespace opbridge {

/// `kit_include` is the folder that holds the headers of the author's kit.
[[nodiscard]] std::unique_ptr<const Target> cpu_target(std::filesystem::path kit_include);

}  // namespace opbridge
