// Names a build after all that decides its result, except the headers, which only the build finds.
#pragma once

#include <string>

#include "kernels/builder/compile_cache.h"

namespace opbridge {

/// A digest of the sources, the commands, the programs and libraries that those name, and the
/// variables that compilers read. It runs a compiler only to ask what "native" means here.
[[nodiscard]] std::string key_of(const BuildRequest& request);

}  // namespace opbridge
