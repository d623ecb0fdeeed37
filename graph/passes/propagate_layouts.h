#pragma once

#include "graph/ir/graph.h"

namespace opbridge {

/// Gives offloaded nodes the layouts that they declare, with as few `layout_transform` copies as it
/// can.
///
///     a = conv(x);  b = avg_pool2d(a * a);  y = conv(b)
///     `x` is transformed to channels-last, and `y` back. Nothing between them is.
///
/// A value goes back to its traced layout only when a reader or the caller needs that, so a
/// transform is never followed by its inverse. Pointwise ops, pooling, padding, resizing and `cat`
/// pass a layout on, and views follow it where strides can express them.
[[nodiscard]] Graph propagate_layouts(Graph graph);

}  // namespace opbridge
