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

/// Each overload in the op table, such as `aten::add.Tensor`.
[[nodiscard]] OPBRIDGE_CORE_API std::vector<std::string> table_ops();

/// For tests, and with no GPU: what CudaKernelSet::list gives, and what NVRTC makes of a source.
[[nodiscard]] OPBRIDGE_CORE_API std::string list_cuda_kernels(
    const std::string& json, const std::vector<std::vector<std::int64_t>>& extents);
[[nodiscard]] OPBRIDGE_CORE_API std::size_t cuda_image_size(const std::string& source,
                                                            int capability);

}  // namespace opbridge
