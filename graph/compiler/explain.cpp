#include "graph/compiler/explain.h"

#include <algorithm>
#include <vector>

#include "graph/codegen/loops.h"
#include "graph/ir/print.h"
#include "graph/passes/plan_memory.h"
#include "kernels/base/error.h"
#include "kernels/base/text.h"

namespace opbridge {
namespace {

/// Leaves out the repeats along expanded axes.
std::int64_t distinct_bytes(const Value& value, const Extents& extents) {
  auto bytes = static_cast<std::int64_t>(size_of(value.dtype));
  for (std::size_t axis = 0; axis < value.shape.size(); ++axis) {
    if (value.strides[axis] != 0) bytes *= value.shape[axis].evaluate(extents);
  }
  return bytes;
}

/// Each element that a kernel touches counts once, however often it is read.
std::int64_t kernel_bytes(const Graph& graph, const Node& node, const Extents& extents) {
  const Fused fused = arrange_loops(std::get<Fused>(node.work));
  const Sweeps sweeps(fused);
  std::vector<std::int64_t> elements(node.operands.size() + node.results.size());
  const auto touch = [&](const Fused::Access& access, Size count) {
    for (std::size_t axis = 0; axis < fused.domain.size(); ++axis) {
      if ((sweeps.axes_of(access.index) >> axis & 1) != 0) count = count * fused.domain[axis];
    }
    elements[access.tensor] += count.evaluate(extents);
  };
  for (const Fused::Term& term : fused.terms) {
    for (const Fused::Access& access : term.accesses)
      touch(access, term.kind == Fused::Term::Kind::kDot ? term.size : 1);
  }
  for (const Fused::Store& store : fused.stores)
    touch(store.access, store.block_stride ? product(fused.domain) : 1);
  std::int64_t bytes = 0;
  auto count = elements.begin();
  for (const auto* list : {&node.operands, &node.results}) {
    for (const ValueId id : *list) {
      const Value& value = graph.values[id];
      bytes +=
          std::min<std::int64_t>(*count++ * size_of(value.dtype), distinct_bytes(value, extents));
    }
  }
  return bytes;
}

/// What another library does is unknown, so all its operands and results count. An update's count
/// is that of the part that it may change.
std::int64_t bytes_moved(const Graph& graph, const Node& node, const Extents& extents) {
  if (std::holds_alternative<Fused>(node.work)) return kernel_bytes(graph, node, extents);
  const auto* offloaded = std::get_if<Offloaded>(&node.work);
  auto bytes = static_cast<std::int64_t>(offloaded == nullptr ? 0 : offloaded->constant_bytes);
  for (std::size_t at = 0; at < node.operands.size(); ++at) {
    const auto is_only_whole = [&](const Update& update) {
      return update.whole == at && update.target != at;
    };
    if (std::ranges::none_of(node.updates, is_only_whole))
      bytes += distinct_bytes(graph.values[node.operands[at]], extents);
  }
  for (const ValueId id : node.results) {
    if (!graph.values[id].home) bytes += distinct_bytes(graph.values[id], extents);
  }
  return bytes;
}

std::string sizes_text(const PreparedGraph& prepared, const Extents& extents) {
  const Graph& graph = prepared.graph;
  std::size_t launches = 0;
  std::int64_t bytes = 0;
  for (std::size_t at = 0; at < graph.nodes.size(); ++at) {
    const bool is_fused = std::holds_alternative<Fused>(graph.nodes[at].work);
    launches += is_fused ? prepared.kernels->launches(at, extents) : 1;
    bytes += bytes_moved(graph, graph.nodes[at], extents);
  }
  const MemoryPlan memory = plan_memory(graph, extents);
  return concat(launches, " launches, ", bytes, " bytes moved, an arena of ", memory.arena_bytes,
                " bytes (", memory.peak_bytes, " live at most)");
}

}  // namespace

std::string explain_graph(const PreparedGraph& prepared, const Extents* extents, bool shapes_vary) {
  const Graph& graph = prepared.graph;
  std::string steps;
  std::size_t fused = 0;
  for (const Node& node : graph.nodes) {
    std::vector<std::string> types;
    for (const ValueId id : node.results) {
      types.push_back(type_text(graph.values[id]) + (graph.values[id].home ? " in place" : ""));
    }
    steps += concat("  ", summary(node), " -> ", join(types), "\n");
    fused += std::holds_alternative<Fused>(node.work) ? 1 : 0;
  }
  const std::string sizes = extents == nullptr ? "an arena that the first run will size"
                                               : sizes_text(prepared, *extents) +
                                                     (shapes_vary ? " at the last shapes" : "");
  return concat("compiled graph ", in_quotes(graph.name), ": ", graph.nodes.size(), " steps, ",
                fused, " fused, ", sizes, "\n", steps, graph.accuracy);
}

}  // namespace opbridge
