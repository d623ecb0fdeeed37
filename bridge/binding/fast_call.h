// The one native call behind a GraphModule's forward.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <memory>
#include <tuple>
#include <utility>
#include <vector>

#include "bridge/graphs/handle.h"

namespace opbridge {

/// A dictionary or a sequence, its size, and the very objects that it must hold at some keys. A
/// dictionary's size may be -1, for any.
using WatchedTable = std::tuple<pybind11::object, Py_ssize_t,
                                std::vector<std::pair<pybind11::object, pybind11::object>>>;

/// A plain C function, since pybind11's dispatch would take longer than a small graph. It gives
/// None once a watched table has changed.
[[nodiscard]] pybind11::object fast_call(const std::shared_ptr<GraphHandle>& graph,
                                         std::vector<WatchedTable> watched);

}  // namespace opbridge
