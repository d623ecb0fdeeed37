#include "graph/compiler/prepared_graph.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "kernels/base/text.h"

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

/// Folding has queued its work on this stream, and runs may come on any.
void wait_for_constants(const Graph& graph, const Host& host) {
  if (std::ranges::none_of(graph.values,
                           [](const Value& value) { return value.constant.has_value(); }))
    return;
  const CudaStream stream(graph.device.device_id, host.current_stream(graph.device));
  cuda_driver().wait_for_stream(stream.handle());
}

void warn_of_unfused_graphs(const Graph& graph, const Framework& framework, bool is_stored) {
  if (static std::atomic_flag said; said.test_and_set()) return;
  framework.warn(concat(
      graph.name,
      is_stored ? ": it holds no code for this processor and release, and there" : ": there",
      graph.device.device_type == kDLCPU
          ? " is no C++ compiler, so graphs will run unfused. Install one, or set CXX to its path."
          : " is no NVRTC, so graphs will run unfused. Put libnvrtc on the library path."));
}

}  // namespace

std::shared_ptr<const PreparedGraph> prepare(Graph graph, const Framework& framework,
                                             const Bundle* bundle, const PassWatcher& watch) {
  std::optional<KernelCall> on_gpu;  // Keeps the graph's GPU current.
  if (graph.device.device_type != kDLCPU) {
    copy_constants_to_gpu(graph, on_gpu.emplace(framework.host(), graph.device));
  }
  graph = simplify(std::move(graph), framework, watch);
  Graph fused = fuse_kernels(graph, watch);
  std::optional<KernelSet> kernels;
  if (on_gpu) {
    kernels = KernelSet::for_gpu(fused, bundle);
    wait_for_constants(graph, framework.host());
  } else {
    if (bundle != nullptr) kernels = KernelSet::read(fused, *bundle, framework.kit_include());
    if (!kernels) kernels = KernelSet::build(fused, framework.kit_include());
  }
  if (!kernels) warn_of_unfused_graphs(graph, framework, bundle != nullptr);
  return std::make_shared<const PreparedGraph>(std::move(kernels ? fused : graph),
                                               std::move(kernels).value_or(KernelSet()));
}

}  // namespace opbridge
