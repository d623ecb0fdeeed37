// TVM's system libraries: kernels that are linked into the program and register themselves.
#pragma once

#include <string_view>

#include "kernels/foreign/tvm/tvm_cuda.h"

namespace opbridge {

/// Both are safe from any thread, and from constructors that run before main.
void register_system_symbol(std::string_view name, void* address);

/// Null if nothing registered `name`.
[[nodiscard]] void* system_symbol(std::string_view name);

/// Lets the library with this prefix find its device code, from now on. `name` is for messages.
void link_system_imports(const std::string& prefix, const std::vector<TvmCudaCode>& code,
                         const std::string& name);

}  // namespace opbridge
