// `opbridge::run_graph`, the one op behind every graph.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

namespace opbridge {

/// Through the dispatcher. `arguments` are the graph's inputs, then its weights.
[[nodiscard]] std::vector<at::Tensor> call_graph_op(const std::string& digest,
                                                    at::TensorList arguments);

}  // namespace opbridge
