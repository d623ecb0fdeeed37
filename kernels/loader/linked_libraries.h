// The shared libraries that modules bring with them.
#pragma once

#include "kernels/loader/shared_library.h"

namespace opbridge {

/// A process holds one library of each name. Throws Error if the module's search path has a
/// library that differs from the one which an earlier module brought under that name.
/// Call it with a ForkGate held.
void check_linked_libraries(const LibraryImage& image);

}  // namespace opbridge
