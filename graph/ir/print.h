// Graphs as text, for people.
#pragma once

#include <ostream>
#include <string>

#include "graph/ir/graph.h"

namespace opbridge {

/// Such as `float32[s0_0, 64]`, where `s0_0` is the extent of input 0 along axis 0.
[[nodiscard]] std::string type_text(const Value& value);

/// One line that says what the node does, and for a call why no code was generated for it.
[[nodiscard]] std::string summary(const Node& node);

/// Both are exact: what differs prints differently.
std::ostream& operator<<(std::ostream& out, const Attribute& attribute);
std::ostream& operator<<(std::ostream& out, const Value& value);

std::ostream& operator<<(std::ostream& out, const Graph& graph);

}  // namespace opbridge
