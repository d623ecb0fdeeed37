// Relay's convolutions, ordinary and transposed, over one, two or three axes.
#pragma once

#include "graph/tvm/relay/layout.h"

namespace opbridge::relay {

/// A result in its plain form, with whole blocks, and the layout that the kernel must return it in.
struct Image {
  ValueId plain;
  Layout layout;
};

/// Takes the data and the weight.
[[nodiscard]] Image convolve(Builder& builder, std::size_t axes, bool transposed);

}  // namespace opbridge::relay
