// The second half of parsing: whether a signature makes sense, and how a call will bind it.
#pragma once

#include "kernels/signature/signature.h"

namespace opbridge {

/// Fills in `bind_steps` and each `present_with`. Throws Error if some call could leave a dtype or
/// an extent unknown.
void resolve(Signature& signature);

}  // namespace opbridge
