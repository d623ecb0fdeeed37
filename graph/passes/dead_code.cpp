#include "graph/passes/dead_code.h"

#include <algorithm>

namespace opbridge {

Graph remove_dead_code(Graph graph) {
  std::vector<bool> live(graph.values.size());
  for (const ValueId id : graph.outputs) live[graph.values[id].base] = true;
  std::vector<Node> kept;
  for (std::size_t at = graph.nodes.size(); at-- != 0;) {
    Node& node = graph.nodes[at];
    const auto* call = std::get_if<Call>(&node.work);
    const bool is_pure = call == nullptr || call->pure;
    if (is_pure && std::ranges::none_of(node.results, [&](ValueId id) { return live[id]; }))
      continue;
    for (const ValueId id : node.operands) live[graph.values[id].base] = true;
    kept.push_back(std::move(node));
  }
  std::ranges::reverse(kept);
  graph.nodes = std::move(kept);
  for (std::size_t id = 0; id < live.size(); ++id) {
    if (!live[id]) graph.values[id].constant.reset();
  }
  return graph;
}

}  // namespace opbridge
