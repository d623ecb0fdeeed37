// Convolution and pooling of channels-last images.
#pragma once

#include "graph/offload/native/machine.h"
#include "graph/offload/native/packed_matrix.h"

namespace opbridge::cpu {

/// How much of the padded axis the first `outputs` windows cover.
[[nodiscard]] constexpr std::int64_t reach(const Slide& slide, std::int64_t outputs) {
  return (outputs - 1) * slide.stride + (slide.kernel - 1) * slide.dilation + 1;
}

/// The rows of `weights` are [kernel row][kernel column][input channel], and its columns are the
/// output channels. In bfloat16, the input channels are padded to whole words. In float32, it uses
/// Winograd's method where that saves time, unless a sum is not finite.
void convolve(const Machine& machine, const Windows& windows, const PackedMatrix& weights);

/// The same, with each sum taken as it is defined.
void convolve_directly(const Machine& machine, const Windows& windows, const PackedMatrix& weights);

/// `weights` is [kernel row][kernel column][channel].
void convolve_depthwise(const Machine& machine, const Windows& windows, const float* weights);

/// NaN wins, and the padding never does.
void max_pool(const Machine& machine, const Windows& windows);

}  // namespace opbridge::cpu
