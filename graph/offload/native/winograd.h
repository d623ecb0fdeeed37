// 3x3 convolution with a quarter of the multiplications, by Winograd's F(4x4, 3x3).
//
// The weights stay as the direct method packs them, and are transformed in the cache as they are
// needed. Stored transformed, they would take four times the memory, and small images would spend
// longer fetching them than using them.
#pragma once

#include "graph/offload/native/machine.h"
#include "graph/offload/native/matmul.h"

namespace opbridge::cpu {

/// False unless the kernel is 3x3, with stride and dilation 1.
[[nodiscard]] bool winograd_pays(const Windows& windows);

/// False if some sum is not finite. The output must then be computed directly, since one NaN or
/// infinity spoils the whole of its tile.
[[nodiscard]] bool convolve_by_winograd(const Machine& machine, const Windows& windows,
                                        const PackedMatrix& weights);

}  // namespace opbridge::cpu
