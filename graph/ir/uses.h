// Who reads each value of a graph, as the graph stood when this was made.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "graph/ir/graph.h"

namespace opbridge {

/// Every method takes a value that owns its memory, and counts the reads of its views too.
class Uses {
 public:
  explicit Uses(const Graph& graph) : readers_(graph.values.size()), outputs_(graph.values.size()) {
    for (std::size_t at = 0; at < graph.nodes.size(); ++at) {
      for (const ValueId id : graph.nodes[at].operands)
        readers_[graph.values[id].base].push_back(at);
    }
    for (const ValueId id : graph.outputs) outputs_[graph.values[id].base] = true;
  }

  /// Positions in the graph's nodes, in order, once for each operand.
  [[nodiscard]] const std::vector<std::size_t>& readers(ValueId base) const {
    return readers_[base];
  }
  [[nodiscard]] bool is_output(ValueId base) const { return outputs_[base]; }
  [[nodiscard]] std::size_t count(ValueId base) const {
    return readers_[base].size() + (outputs_[base] ? 1 : 0);
  }

  /// Empty unless one operand of one node is the only use.
  [[nodiscard]] std::optional<std::size_t> sole_reader(ValueId base) const {
    return count(base) == 1 && !outputs_[base] ? std::optional(readers_[base][0]) : std::nullopt;
  }

 private:
  std::vector<std::vector<std::size_t>> readers_;
  std::vector<bool> outputs_;
};

}  // namespace opbridge
