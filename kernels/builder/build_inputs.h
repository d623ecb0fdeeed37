// The headers that a build read, and the places where a new header would have been read instead.
#pragma once

#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace opbridge {

/// The absolute paths in a Makefile rule, as compilers write it for -MD.
[[nodiscard]] std::vector<std::filesystem::path> rule_inputs(const std::string& rule);

/// A record of `files`, and of each path in `folders` or beside a file where the compiler may have
/// looked for a header. Empty if one has changed since `start` was made, for the compiler may then
/// have seen something else.
[[nodiscard]] std::optional<std::string> record_inputs(const std::set<std::filesystem::path>& files,
                                                       std::set<std::filesystem::path> folders,
                                                       const std::filesystem::path& start);

/// Whether all is still as `record_inputs` found it.
[[nodiscard]] bool inputs_are_unchanged(std::string_view record);

}  // namespace opbridge
