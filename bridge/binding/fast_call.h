// The one native call behind a GraphModule's forward.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>

#include "bridge/graphs/handle.h"

namespace opbridge {

/// A plain C function, since pybind11's dispatch would take longer than a small graph.
[[nodiscard]] pybind11::object fast_call(const std::shared_ptr<GraphHandle>& graph);

}  // namespace opbridge
