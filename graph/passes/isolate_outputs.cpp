#include "graph/passes/isolate_outputs.h"

#include <utility>

#include "graph/ir/edit.h"

namespace opbridge {

Graph isolate_outputs(Graph graph) {
  std::vector<bool> available(graph.values.size());
  for (const Node& node : graph.nodes) {
    for (const ValueId id : node.results) available[id] = true;
  }
  const auto isolate = [&](ValueId& id, bool is_fit) {
    if (is_fit && available[graph.values[id].base]) {
      available[graph.values[id].base] = false;
      return;
    }
    const ValueId copy = add_dense_like(graph, id);
    graph.nodes.push_back(make_copy(graph, "output", std::exchange(id, copy), copy));
  };
  // A value that is both written and returned can then be made in place.
  const std::size_t results = graph.results().size();
  for (ValueId& id : std::span(graph.outputs).subspan(results))
    isolate(id, is_whole(graph, graph.values[id]));
  for (ValueId& id : std::span(graph.outputs).first(results))
    isolate(id, covers_base(graph, graph.values[id]));
  return graph;
}

}  // namespace opbridge
