#include "graph/passes/join_steps.h"

#include "graph/ir/edit.h"
#include "graph/ir/uses.h"
#include "graph/offload/backend.h"
#include "kernels/base/error.h"

namespace opbridge {
namespace {

/// Makes `reader` do the work of `node` too, if their backend can.
bool join_into(const Graph& graph, const Node& node, Node& reader) {
  const auto* first = std::get_if<Offloaded>(&node.work);
  auto* second = std::get_if<Offloaded>(&reader.work);
  if (first == nullptr || second == nullptr || first->backend != second->backend ||
      first->backend == nullptr || first->backend->join == nullptr) {
    return false;
  }
  const Value& between = graph.values[node.results[0]];
  const Value& read = graph.values[reader.operands[0]];
  if (read.base != between.base || !are_alike(read, between)) return false;
  auto step = first->backend->join(first->step, second->step, between);
  if (!step) return false;
  second->step = std::move(step);
  reader.name = second->name = concat(first->name, "+", second->name);
  second->json = concat(first->json, "\n", second->json);
  second->constant_bytes += first->constant_bytes;
  reader.operands[0] = node.operands[0];
  reader.modules.insert(reader.modules.begin(), node.modules.begin(), node.modules.end());
  return true;
}

}  // namespace

Graph join_steps(Graph graph) {
  const Uses uses(graph);
  std::vector<bool> joined(graph.nodes.size());
  for (std::size_t at = 0; at < graph.nodes.size(); ++at) {
    const Node& node = graph.nodes[at];
    if (node.operands.size() != 1 || node.results.size() != 1) continue;
    const std::optional<std::size_t> reader = uses.sole_reader(node.results[0]);
    joined[at] = reader && join_into(graph, node, graph.nodes[*reader]);
  }
  remove_nodes(graph, joined);
  return graph;
}

}  // namespace opbridge
