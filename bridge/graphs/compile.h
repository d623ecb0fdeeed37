// The way in for graphs that Python has imported.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "bridge/graphs/handle.h"

namespace opbridge {

/// Gets a pass's name, and the graph after it as text.
using GraphDump = std::function<void(const std::string&, const std::string&)>;

/// The graph keeps `constants`, which nothing may change afterwards. `dump` may be empty.
[[nodiscard]] OPBRIDGE_CORE_API std::shared_ptr<GraphHandle> compile_graph(
    std::string json, const std::vector<at::Tensor>& constants, const GraphDump& dump);

}  // namespace opbridge
