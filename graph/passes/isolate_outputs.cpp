#include "graph/passes/isolate_outputs.h"

#include "graph/ir/match.h"

namespace opbridge {
namespace {

bool covers(const Value& view, const Value& base) {
  return view.offset == 0 && dense_order(view) && dense_order(base) && view.dtype == base.dtype &&
         product(view.shape) == product(base.shape);
}

ValueId add_copy(Graph& graph, ValueId id) {
  const Value value = graph.values[id];
  const ValueId copy = graph.add(value.dtype, value.shape,
                                 dense_order(value) ? value.strides : contiguous_strides(value.shape));
  Node node{"output", {id}, {copy}, Call{"aten::clone", {{"self", {Attribute::Tensor{}}}}, {0}}};
  match_call(graph, node);
  graph.nodes.push_back(std::move(node));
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
    if (available[base] && covers(graph.values[id], graph.values[base])) {
      available[base] = false;
    } else {
      id = add_copy(graph, id);
    }
  }
  return graph;
}

}  // namespace opbridge
