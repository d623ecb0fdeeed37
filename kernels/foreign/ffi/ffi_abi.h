// Modules with tvm-ffi's ABI, served by the libtvm_ffi of the package apache-tvm-ffi.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <string>

#include "kernels/loader/call.h"
#include "kernels/loader/shared_library.h"

namespace opbridge {

/// Also true of a module from TVM 0.21, which `ffi_redirections` refuses.
[[nodiscard]] bool is_ffi_module(const ElfInfo& elf);

/// Where to look for libtvm_ffi if the dynamic linker does not find it.
void set_ffi_folder(const std::filesystem::path& folder);

/// Loads libtvm_ffi, which the module needs before it is opened. Throws Error, saying what to
/// install, if there is none, or if the module needs a service that nobody has.
[[nodiscard]] Redirections ffi_redirections(const LibraryImage& image);

/// Gives the library tvm-ffi's services, and returns its functions as classic packed kernels.
[[nodiscard]] std::map<std::string, Kernel, std::less<>> ffi_kernels(const SharedLibrary& library);

}  // namespace opbridge
