// Runs a compiler. No shell is involved, so arguments are never interpreted.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace opbridge {

struct ProcessResult {
  bool succeeded = false;
  /// Standard output and standard error together.
  std::string output;
};

/// `name` itself if it has a slash, or else its first match on PATH. Empty if it cannot be run.
[[nodiscard]] std::optional<std::filesystem::path> find_program(const std::string& name);

/// Waits for the program, whose path is `command[0]`. Throws Error if it cannot be started.
[[nodiscard]] ProcessResult run_process(const std::vector<std::string>& command);

/// Calls `job` for each index below `count`, and passes on an exception once all have stopped.
void run_on_all_cores(std::size_t count, const std::function<void(std::size_t)>& job);

}  // namespace opbridge
