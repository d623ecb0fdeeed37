// The one native call behind a GraphModule's forward.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <memory>
#include <vector>

#include "bridge/binding/watched.h"
#include "bridge/graphs/handle.h"

namespace opbridge {

/// A plain C function, since pybind11's dispatch would take longer than a small graph. It gives
/// None once a watched table has changed.
[[nodiscard]] pybind11::object fast_call(const std::shared_ptr<GraphHandle>& graph,
                                         std::vector<WatchedTable> watched);

}  // namespace opbridge
