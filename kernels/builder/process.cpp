#include "kernels/builder/process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <future>
#include <thread>

#include "kernels/base/error.h"
#include "kernels/base/file.h"

namespace opbridge {

namespace fs = std::filesystem;

std::optional<fs::path> find_program(const std::string& name) {
  const char* search_path = std::getenv("PATH");
  const bool is_path = name.find('/') != std::string::npos;
  std::istringstream folders(is_path || search_path == nullptr ? "." : search_path);
  for (std::string folder; std::getline(folders, folder, ':');) {
    const fs::path candidate = fs::path(folder) / name;
    if (access(candidate.c_str(), X_OK) == 0 && fs::is_regular_file(candidate)) {
      return fs::absolute(candidate);
    }
  }
  return std::nullopt;
}

ProcessResult run_process(const std::vector<std::string>& command) {
  // A file, not a pipe: a compiler server that inherits a pipe would hold it open for ever.
  const File output(memfd_create("compiler output", MFD_CLOEXEC), command.front());
  std::vector<char*> arguments;
  arguments.reserve(command.size() + 1);
  for (const std::string& word : command) arguments.push_back(const_cast<char*>(word.c_str()));
  arguments.push_back(nullptr);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, output.descriptor(), STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, output.descriptor(), STDERR_FILENO);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  pid_t child = 0;
  const int failure =
      posix_spawn(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (failure != 0) {
    refuse(command.front(), ": cannot run it: ", std::generic_category().message(failure), ".");
  }

  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  ProcessResult result{WIFEXITED(status) && WEXITSTATUS(status) == 0,
                       std::string(output.size(), '\0')};
  output.read_at(0, result.output.data(), result.output.size());
  return result;
}

void run_on_all_cores(std::size_t count, const std::function<void(std::size_t)>& job) {
  std::atomic<std::size_t> next = 0;
  const auto work = [&] {
    for (std::size_t index = next++; index < count; index = next++) job(index);
  };
  std::vector<std::future<void>> others;
  while (others.size() + 1 < std::min<std::size_t>(count, std::thread::hardware_concurrency())) {
    others.push_back(std::async(std::launch::async, work));
  }
  work();
  for (auto& other : others) other.get();
}

}  // namespace opbridge
