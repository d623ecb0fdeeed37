// Who makes and reads each value of a graph, as the graph stood when this was made.
#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <vector>

#include "graph/ir/graph.h"

namespace opbridge {

/// Every method takes a value that owns its memory, and counts the reads of its views too.
class Uses {
 public:
  explicit Uses(const Graph& graph)
      : readers_(graph.values.size()),
        outputs_(graph.values.size()),
        producers_(graph.values.size()) {
    for (std::size_t at = 0; at < graph.nodes.size(); ++at) {
      for (const ValueId id : graph.nodes[at].operands)
        readers_[graph.values[id].base].push_back(at);
      for (const ValueId id : graph.nodes[at].results) producers_[id] = at;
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

  /// Whether the graph has no use for it after the node at this position.
  [[nodiscard]] bool dies_by(ValueId base, std::size_t node) const {
    return !outputs_[base] && (readers_[base].empty() || readers_[base].back() <= node);
  }
  /// The position of the node that makes it. Empty for an argument or a constant.
  [[nodiscard]] std::optional<std::size_t> producer(ValueId base) const { return producers_[base]; }

  /// The position of the first later node that could update one of this node's operands in place,
  /// or else the end. Moving this node's reads that far would cost a copy of that operand.
  [[nodiscard]] std::size_t deadline(const Graph& graph, std::size_t node) const {
    std::size_t first = graph.nodes.size();
    for (const ValueId id : graph.nodes[node].operands) {
      const ValueId base = graph.values[id].base;
      const std::size_t last = readers_[base].back();
      const Node& reader = graph.nodes[last];
      for (const Update& update : reader.updates) {
        if (last == node || graph.values[reader.operands[update.whole]].base != base) continue;
        first = std::min(first, last);
      }
    }
    return first;
  }

  /// Empty unless one operand of one node is the only use.
  [[nodiscard]] std::optional<std::size_t> sole_reader(ValueId base) const {
    return count(base) == 1 && !outputs_[base] ? std::optional(readers_[base][0]) : std::nullopt;
  }

 private:
  std::vector<std::vector<std::size_t>> readers_;
  std::vector<bool> outputs_;
  std::vector<std::optional<std::size_t>> producers_;
};

}  // namespace opbridge
