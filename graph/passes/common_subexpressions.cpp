#include "graph/passes/common_subexpressions.h"

#include <sstream>
#include <unordered_map>

#include "graph/ir/print.h"

namespace opbridge {
namespace {

/// Where a view's base has itself become a view, this goes on to the base of that.
ValueId owner_of(const Graph& graph, ValueId id) { return graph.base_of(id).base; }

std::string key_of(const Graph& graph, const Node& node, const Call& call) {
  std::ostringstream key;
  key << call.op;
  for (const auto& [name, attribute] : call.arguments) key << ';' << name << '=' << attribute;
  for (const ValueId id : node.operands) {
    key << ';' << owner_of(graph, id) << '+' << graph.values[id].offset << ' ' << graph.values[id];
  }
  for (std::size_t at = 0; at < node.results.size(); ++at) {
    key << '>' << call.picks[at] << ' ' << graph.values[node.results[at]];
  }
  return std::move(key).str();
}

}  // namespace

Graph merge_common_subexpressions(Graph graph) {
  std::unordered_map<std::string, std::size_t> seen;
  std::vector<Node> kept;
  for (Node& node : graph.nodes) {
    const auto* call = std::get_if<Call>(&node.work);
    const std::size_t first =
        call == nullptr || !call->pure
            ? kept.size()
            : seen.try_emplace(key_of(graph, node, *call), kept.size()).first->second;
    if (first == kept.size()) {
      kept.push_back(std::move(node));
      continue;
    }
    for (std::size_t at = 0; at < node.results.size(); ++at) {
      graph.values[node.results[at]].base = kept[first].results[at];
    }
  }
  graph.nodes = std::move(kept);
  for (ValueId id = 0; id < graph.values.size(); ++id) graph.values[id].base = owner_of(graph, id);
  return graph;
}

}  // namespace opbridge
