// TVM's system libraries: kernels that are linked into the program and register themselves.
#pragma once

#include <string_view>

namespace opbridge {

/// Both are safe from any thread, and from constructors that run before main.
void register_system_symbol(std::string_view name, void* address);

/// Null if nothing registered `name`.
[[nodiscard]] void* system_symbol(std::string_view name);

}  // namespace opbridge
