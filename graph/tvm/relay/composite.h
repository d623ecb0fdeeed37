// The composites that TVM makes for BNNS and oneDNN: a layer, and the stages that follow it.
#pragma once

#include <optional>

#include "graph/tvm/relay/builder.h"

namespace opbridge::relay {

/// For a kernel named `<library>.<layer>[_bias][_sum][_<activation>]`, such as
/// `dnnl.conv2d_bias_relu`. Empty for any other name.
[[nodiscard]] std::optional<ValueId> composite(Builder& builder);

/// An operator that is also a composite's activation. It reads `a_min` and `a_max`.
[[nodiscard]] ValueId clip(Builder& builder, ValueId x);

}  // namespace opbridge::relay
