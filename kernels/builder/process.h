// Runs a compiler. Its arguments are never interpreted.
#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

namespace opbridge {

struct ProcessResult {
  bool succeeded = false;
  /// The signal that killed the program, or the one that a shell ran for it. Otherwise 0.
  int signal = 0;
  /// Standard output and standard error together.
  std::string output;
};

/// `name` itself if it has a slash, or else its matches on PATH in order, if they can be run.
[[nodiscard]] std::vector<std::filesystem::path> find_programs(const std::string& name);

/// Waits for the program, whose path is `command[0]`. Throws Error if it cannot be started.
[[nodiscard]] ProcessResult run_process(const std::vector<std::string>& command);

/// Calls `job` for each index below `count`, on no more threads than there are usable cores, and
/// passes on an exception once all have stopped.
void run_on_all_cores(std::size_t count, const std::function<void(std::size_t)>& job);

}  // namespace opbridge
