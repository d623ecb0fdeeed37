// Large constant tables that a graph looks rows up in. A stored one is read as its rows are needed.
#pragma once

#include <map>

#include "graph/ir/graph.h"
#include "kernels/base/source.h"

namespace opbridge {

/// For each constant whose memory is still to be filled, where its bytes are.
using UnreadConstants = std::map<const void*, Source>;

/// Fills the constants that the graph needs whole, and puts a step before each lookup that fetches
/// its rows. A table in memory gets that step too, so that both give the same generated code.
[[nodiscard]] Graph fetch_constants(Graph graph, const UnreadConstants& unread, const Host& host);

}  // namespace opbridge
