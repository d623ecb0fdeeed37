#include "graph/passes/fuse_casts.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "graph/ir/edit.h"
#include "graph/ir/match.h"
#include "graph/ir/uses.h"

namespace opbridge {
namespace {

bool is_only_rounded(const Graph& graph, const Uses& uses, ValueId base) {
  const auto rounds = [&](std::size_t reader) {
    const Node& node = graph.nodes[reader];
    const auto* work = std::get_if<Offloaded>(&node.work);
    for (std::size_t at = 0; work != nullptr && at < node.operands.size(); ++at) {
      const Value& read = graph.values[node.operands[at]];
      if (read.base == base && !(work->rounds[at] && read.dtype == graph.values[base].dtype))
        return false;
    }
    return work != nullptr;
  };
  return !uses.is_output(base) && std::ranges::all_of(uses.readers(base), rounds);
}

/// Null unless the node only rounds a float32 argument, and keeps its layout.
const Value* rounded_argument(const Graph& graph, const Uses& uses, const Node& node) {
  if (node.match() == nullptr || !node.match()->is_copy()) return nullptr;
  const Value* source = matched_tensor(graph, node, 0);
  const Value& result = graph.values[node.results[0]];
  const bool fits = source != nullptr && !uses.producer(source->base) &&
                    source->dtype == DType::kFloat32 && result.dtype == DType::kBFloat16 &&
                    source->shape == result.shape && has_strides(*source, result.strides);
  return fits ? source : nullptr;
}

}  // namespace

Graph fuse_casts(Graph graph) {
  const Uses uses(graph);
  std::unordered_map<ValueId, Value> sources;
  std::unordered_set<ValueId> narrowed;
  std::vector<bool> removed(graph.nodes.size());
  for (std::size_t at = 0; at < graph.nodes.size(); ++at) {
    const Node& node = graph.nodes[at];
    if (node.results.empty() || !is_only_rounded(graph, uses, node.results[0])) continue;
    if (const auto* work = std::get_if<Offloaded>(&node.work)) {
      if (work->can_round_result) narrowed.insert(node.results[0]);
    } else if (const Value* source = rounded_argument(graph, uses, node)) {
      sources.emplace(node.results[0], *source);
      removed[at] = true;
    }
  }
  for (Value& value : graph.values) {
    if (narrowed.contains(value.base)) value.dtype = DType::kBFloat16;
    const auto source = sources.find(value.base);
    if (source == sources.end()) continue;
    value.dtype = DType::kFloat32;
    value.base = source->second.base;
    value.offset = value.offset + source->second.offset;
  }
  remove_nodes(graph, removed);
  return graph;
}

}  // namespace opbridge
