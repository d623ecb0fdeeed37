#include "graph/passes/plan_memory.h"

#include <algorithm>

#include "graph/passes/pack_arena.h"
#include "graph/passes/place_writes.h"

namespace opbridge {
namespace {

class Planner {
 public:
  Planner(const Graph& graph, const Extents& extents)
      : graph_(graph),
        extents_(extents),
        reuses_(!graph.skipped.contains("plan_memory")),
        last_use_(graph.values.size()),
        buffer_of_(graph.values.size()) {}

  MemoryPlan run() {
    for (std::size_t step = 0; step < graph_.nodes.size(); ++step) {
      const Node& node = graph_.nodes[step];
      for (const ValueId id : node.results) last_use_[graph_.home_of(id)] = step;
      for (const ValueId id : node.operands) last_use_[graph_.home_of(id)] = step;
    }
    std::vector<bool> is_output(graph_.values.size());
    for (const ValueId id : graph_.outputs) is_output[graph_.home_of(id)] = true;
    for (std::size_t step = 0; step < graph_.nodes.size(); ++step) {
      const Node& node = graph_.nodes[step];
      for (std::size_t at = 0; at < node.results.size() && !returns_results(node); ++at) {
        const ValueId id = node.results[at];
        if (!is_output[id] && !graph_.values[id].home) assign(step, at);
      }
    }
    const Packing packing = pack_arena(buffers_);
    MemoryPlan plan{buffer_of_, packing.bytes, packing.peak_bytes};
    for (std::optional<std::size_t>& offset : plan.offsets) {
      if (offset) offset = packing.offsets[*offset];
    }
    return plan;
  }

 private:
  void assign(std::size_t step, std::size_t result) {
    const Node& node = graph_.nodes[step];
    const ValueId id = node.results[result];
    const std::size_t alignment = graph_.device.device_type == kDLCPU ? kAlignment : 2 * kAlignment;
    const std::size_t bytes =
        (spanned_bytes(graph_.values[id], extents_) + alignment - 1) / alignment * alignment;
    for (const ValueId operand : node.operands) {
      const ValueId base = graph_.home_of(operand);
      const std::optional<std::size_t> buffer = buffer_of_[base];
      if (!reuses_ || !buffer || last_use_[base] != step || buffers_[*buffer].bytes != bytes ||
          !may_overwrite(graph_, node, result, base)) {
        continue;
      }
      last_use_[base] = graph_.nodes.size();  // No other result may take it.
      buffers_[*buffer].last = last_use_[id];
      buffer_of_[id] = buffer;
      return;
    }
    buffer_of_[id] = buffers_.size();
    buffers_.push_back({bytes, step, reuses_ ? last_use_[id] : graph_.nodes.size()});
  }

  const Graph& graph_;
  const Extents& extents_;
  bool reuses_;
  /// Both by value.
  std::vector<std::size_t> last_use_;
  std::vector<std::optional<std::size_t>> buffer_of_;
  std::vector<Lifetime> buffers_;
};

}  // namespace

bool returns_results(const Node& node) {
  const auto* offloaded = std::get_if<Offloaded>(&node.work);
  const auto* call = std::get_if<Call>(&node.work);
  return offloaded != nullptr ? offloaded->returns_results
                              : call != nullptr && !call->fills_results;
}

MemoryPlan plan_memory(const Graph& graph, const Extents& extents) {
  return Planner(graph, extents).run();
}

}  // namespace opbridge
