// The ops that composites start from.
#pragma once

#include <optional>

#include "graph/ir/uses.h"
#include "graph/offload/composite.h"

namespace opbridge {

/// The composite that a node is by itself, such as `conv2d_bias`. Any other pure call whose
/// arguments are tensors and numbers is an OtherOp. Results that nothing reads,
/// after the first, are left out.
[[nodiscard]] std::optional<Composite> find_root(const Graph& graph, const Uses& uses,
                                                 const Node& node);

/// Whether it is a convolution or a dense layer. The first axis of its weight then gives the
/// channels along axis 1 of its result.
[[nodiscard]] bool is_layer(const Composite& root);

/// Whether it is a layer on the CPU with a float32 result and no residual, whose weight and bias
/// are constants, and whose weight nothing else reads. A pass may then change them.
[[nodiscard]] bool has_own_weights(const Composite& root, const Uses& uses);

/// An operand of `node`, which is pointwise and reads `layer`'s result alike as `view`, as one
/// value for each channel. Empty if it varies in any other way.
[[nodiscard]] std::optional<Value> per_channel(const Graph& graph, const Node& node,
                                               std::size_t operand, const Value& view,
                                               const Value& layer);

}  // namespace opbridge
