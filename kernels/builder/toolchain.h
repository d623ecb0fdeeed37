// The compilers on this machine, and the commands that build a module with them.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "kernels/builder/command.h"
#include "kernels/builder/compile_cache.h"

namespace opbridge {

[[nodiscard]] bool is_cuda(const std::filesystem::path& source);

/// The flags that every C++ source gets on any machine, before those of the request.
[[nodiscard]] Command common_cpp_flags();

/// Whether the C++ compiler that `compile_command` would name is there.
[[nodiscard]] bool has_compiler();

/// The GPUs that nvcc can build for, such as 90. Empty if it is missing or does not say.
[[nodiscard]] std::vector<std::int64_t> nvcc_architectures();

/// The command for one of the request's sources, without its input and output files. The compiler
/// is $CXX or c++, and for CUDA that is not emulated $CUDACXX or nvcc. Throws Error if that is
/// missing.
[[nodiscard]] Command compile_command(const BuildRequest& request,
                                      const std::filesystem::path& source);

[[nodiscard]] Command link_command(const BuildRequest& request,
                                   const std::vector<std::string>& objects,
                                   const std::string& output);

}  // namespace opbridge
