// `opbridge::run_graph`, the one op behind every graph.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string>
#include <vector>

#include "bridge/visibility.h"

namespace opbridge {

class GraphHandle;

/// For a graph that writes, where gradients are on. The results, and the written arguments at the
/// positions `tracked`, get a derivative that raises. Empty, with nothing done, if the call needs
/// the dispatcher.
[[nodiscard]] OPBRIDGE_CORE_API std::optional<std::vector<at::Tensor>> run_in_place_with_history(
    const GraphHandle& graph, const std::vector<at::Tensor>& arguments,
    const std::vector<std::size_t>& tracked);

/// Through the dispatcher. `arguments` are the graph's inputs, then its weights. None is changed:
/// new values for those that the graph writes follow its results.
[[nodiscard]] std::vector<at::Tensor> call_graph_op(const std::string& digest,
                                                    at::TensorList arguments);

}  // namespace opbridge
