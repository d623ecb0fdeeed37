// The JSON in which the importer hands over a graph, and bundles store it. docs/formats.md lists
// its fields.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "graph/ir/graph.h"

namespace opbridge {

/// Each call has been matched against the op table. A value's "constant" is a position in
/// `constants`, whose sizes in bytes are `constant_bytes`. Throws Error, naming `source`.
[[nodiscard]] Graph read_graph(std::string_view json, std::span<const Constant> constants,
                               std::span<const std::size_t> constant_bytes,
                               const std::string& source);

}  // namespace opbridge
