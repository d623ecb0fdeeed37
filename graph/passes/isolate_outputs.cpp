#include "graph/passes/isolate_outputs.h"

#include "graph/ir/edit.h"

namespace opbridge {
namespace {

ValueId add_copy(Graph& graph, ValueId id) {
  const Value value = graph.values[id];
  const ValueId copy =
      graph.add(value.dtype, value.shape,
                dense_order(value) ? value.strides : contiguous_strides(value.shape));
  graph.nodes.push_back(make_call(graph, "output", "aten::clone", {{"self", id}}, {}, copy));
  return copy;
}

}  // namespace

Graph isolate_outputs(Graph graph) {
  std::vector<bool> available(graph.values.size());
  for (const Node& node : graph.nodes) {
    for (const ValueId id : node.results) available[id] = true;
  }
  for (ValueId& id : graph.outputs) {
    const ValueId base = graph.values[id].base;
    if (available[base] && covers_base(graph, graph.values[id])) {
      available[base] = false;
    } else {
      id = add_copy(graph, id);
    }
  }
  return graph;
}

}  // namespace opbridge
