// What `python -m opbridge inspect` shows.
#pragma once

#include <filesystem>
#include <string>

namespace opbridge {

/// JSON that describes a module, graph, params file or bundle; docs/formats.md lists its keys. Only
/// a module with a manifest is loaded, since the manifest comes from a function. With `list_nodes`,
/// a graph also gives its nodes and edges.
[[nodiscard]] std::string describe_file(const std::filesystem::path& path, bool list_nodes);

}  // namespace opbridge
