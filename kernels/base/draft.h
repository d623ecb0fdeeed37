// Files and folders that hold unfinished work, and the removal of those whose process has died.
//
// A draft's name says which process made it, so nothing here needs the file system to have locks.
#pragma once

#include <filesystem>

namespace opbridge {

/// A hidden name in `folder` that nothing else uses.
[[nodiscard]] std::filesystem::path draft_in(const std::filesystem::path& folder);

[[nodiscard]] bool is_draft(const std::filesystem::path& path);

/// Removes each draft whose process is known to have ended. One from another machine or container
/// goes once it has lain unchanged for a day. What cannot be removed is left.
void remove_abandoned_drafts(const std::filesystem::path& folder);

}  // namespace opbridge
