// A compiler's command line, and what it says about where the compiler will look.
#pragma once

#include <filesystem>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace opbridge {

using Command = std::vector<std::string>;

/// The parts of `text` between separators, without the empty ones.
[[nodiscard]] Command split_at(std::string_view text, std::string_view separators);

/// The words, each followed by those inside it, as in -Wl,-L,lib or -ccbin=g++ or @flags.txt.
[[nodiscard]] Command unfolded(const Command& command);

/// What follows each `option`, in the same word or the next.
[[nodiscard]] Command values_of(const Command& words, std::string_view option);

/// Those that flags and the environment add to the compiler's own, as absolute paths.
[[nodiscard]] std::set<std::filesystem::path> header_folders(const Command& command);
[[nodiscard]] std::set<std::filesystem::path> library_folders(const Command& command);

}  // namespace opbridge
