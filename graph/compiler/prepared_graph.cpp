#include "graph/compiler/prepared_graph.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "graph/codegen/cpu/cpu_target.h"
#include "graph/codegen/cuda/cuda_target.h"
#include "kernels/base/text.h"
#include "kernels/loader/cuda_module.h"

namespace opbridge {
namespace {

void copy_constants_to_gpu(Graph& graph, const KernelCall& call) {
  for (Value& value : graph.values) {
    if (!value.constant) continue;
    const std::size_t bytes = spanned_bytes(value, {});
    const auto copy = std::make_shared<const Buffer>(call.host().allocate(bytes, graph.device));
    copy_bytes(call, copy->data, graph.device, value.constant->data, kCpu, bytes);
    value.constant = {copy->data, copy};
  }
}

bool holds_constants(const Graph& graph) {
  return std::ranges::any_of(graph.values,
                             [](const Value& value) { return value.constant.has_value(); });
}

/// Folding has queued its work on this stream, and runs may come on any. `had_some` covers the
/// constants that a backend has since taken over.
void wait_for_constants(const Graph& graph, bool had_some, const Host& host) {
  if (!had_some && !holds_constants(graph)) return;
  const CudaStream stream(graph.device.device_id, host.current_stream(graph.device));
  cuda_driver().wait_for_stream(stream.handle());
}

void warn_of_unfused_graphs(const Graph& graph, const Target& target, const Framework& framework,
                            bool is_stored) {
  if (static std::atomic_flag said; said.test_and_set()) return;
  framework.warn(concat(graph.name,
                        is_stored ? ": it holds no code for this processor and release, and" : ":",
                        " there is no ", target.compiler(), ", so graphs will run unfused. ",
                        target.how_to_install()));
}

}  // namespace

std::shared_ptr<const PreparedGraph> prepare(Graph graph, const Framework& framework,
                                             const Bundle* bundle, const PassWatcher& watch) {
  std::optional<KernelCall> on_gpu;  // Keeps the graph's GPU current.
  if (graph.device.device_type != kDLCPU) {
    copy_constants_to_gpu(graph, on_gpu.emplace(framework.host(), graph.device));
  }
  const bool has_constants = holds_constants(graph);
  graph = simplify(std::move(graph), framework, watch);
  if (on_gpu) wait_for_constants(graph, has_constants, framework.host());
  const std::unique_ptr<const Target> target =
      on_gpu ? cuda_target({graph.device.device_id, on_gpu->stream})
             : cpu_target(framework.kit_include());
  Graph fused = fuse_kernels(graph, target->policy(), watch);
  if (std::shared_ptr<const KernelSet> kernels = target->build(fused, bundle)) {
    return std::make_shared<const PreparedGraph>(std::move(fused), std::move(kernels));
  }
  warn_of_unfused_graphs(graph, *target, framework, bundle != nullptr);
  return std::make_shared<const PreparedGraph>(leave_unfused(std::move(graph), {}), nullptr);
}

}  // namespace opbridge
