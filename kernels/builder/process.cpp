#include "kernels/builder/process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <future>
#include <optional>

#include "kernels/base/cpu.h"
#include "kernels/base/error.h"
#include "kernels/base/file.h"

namespace opbridge {
namespace {

namespace fs = std::filesystem;

/// A shell reports a program that signal N killed with the status 128 + N. So does this file.
constexpr int kKilledStatus = 128;

/// The child can wait for its own children, whatever this process does with signals.
class SpawnSettings {
 public:
  SpawnSettings(const File& output, const File& errors) {
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_adddup2(&files, errors.descriptor(), STDERR_FILENO);
    posix_spawn_file_actions_adddup2(&files, output.descriptor(), STDOUT_FILENO);
    posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawnattr_init(&signals);
    sigset_t set;
    sigemptyset(&set);
    posix_spawnattr_setsigmask(&signals, &set);
    sigaddset(&set, SIGCHLD);
    posix_spawnattr_setsigdefault(&signals, &set);
    posix_spawnattr_setflags(&signals, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);
  }
  SpawnSettings(const SpawnSettings&) = delete;
  SpawnSettings& operator=(const SpawnSettings&) = delete;
  ~SpawnSettings() {
    posix_spawn_file_actions_destroy(&files);
    posix_spawnattr_destroy(&signals);
  }

  posix_spawn_file_actions_t files{};
  posix_spawnattr_t signals{};
};

/// A file, not a pipe: a compiler server that inherits a pipe would hold it open for ever.
File output_file(const std::string& program) {
  return {memfd_create("compiler output", MFD_CLOEXEC), program};
}

/// The exit status, or empty if this process ignores SIGCHLD, or another part of it took the
/// status.
std::optional<int> spawn_and_wait(const std::vector<std::string>& command,
                                  const SpawnSettings& settings) {
  std::vector<char*> arguments;
  for (const std::string& word : command) arguments.push_back(const_cast<char*>(word.c_str()));
  arguments.push_back(nullptr);
  pid_t child = 0;
  if (const int failure = posix_spawn(&child, arguments[0], &settings.files, &settings.signals,
                                      arguments.data(), environ)) {
    refuse(command.front(), ": cannot run it: ", std::generic_category().message(failure), ".");
  }
  int status = 0;
  while (waitpid(child, &status, 0) < 0) {
    if (errno != EINTR) return std::nullopt;
  }
  return WIFSIGNALED(status) ? kKilledStatus + WTERMSIG(status) : WEXITSTATUS(status);
}

bool discards_statuses() {
  struct sigaction action{};
  sigaction(SIGCHLD, nullptr, &action);
  return action.sa_handler == SIG_IGN || (action.sa_flags & SA_NOCLDWAIT) != 0;
}

ProcessResult result_of(int status, const File& output) {
  const bool was_killed = status > kKilledStatus && status < kKilledStatus + NSIG;
  return {status == 0, was_killed ? status - kKilledStatus : 0, output.read_all()};
}

/// A shell waits in this process's place, and prints the status. The command is data to it.
ProcessResult run_under_shell(std::vector<std::string> command) {
  const File output = output_file(command.front());
  const File report = output_file(command.front());
  command.insert(command.begin(), {"/bin/sh", "-c", R"("$@" >&2; echo $?)", "sh"});
  spawn_and_wait(command, SpawnSettings(report, output));
  int status = kKilledStatus + SIGKILL;  // If the shell itself did not last.
  if (report.size() != 0) std::istringstream(report.read_all()) >> status;
  return result_of(status, output);
}

}  // namespace

std::vector<fs::path> find_programs(const std::string& name) {
  const char* search_path = std::getenv("PATH");
  const bool is_path = name.find('/') != std::string::npos;
  std::istringstream folders(is_path || search_path == nullptr ? "." : search_path);
  std::vector<fs::path> programs;
  for (std::string folder; std::getline(folders, folder, ':');) {
    const fs::path candidate = fs::path(folder) / name;
    std::error_code gone;
    if (access(candidate.c_str(), X_OK) == 0 && fs::is_regular_file(candidate, gone)) {
      programs.push_back(fs::absolute(candidate));
    }
  }
  return programs;
}

ProcessResult run_process(const std::vector<std::string>& command) {
  if (discards_statuses()) return run_under_shell(command);
  const File output = output_file(command.front());
  const std::optional<int> status = spawn_and_wait(command, SpawnSettings(output, output));
  return status ? result_of(*status, output) : run_under_shell(command);
}

void run_on_all_cores(std::size_t count, const std::function<void(std::size_t)>& job) {
  std::atomic<std::size_t> next = 0;
  const auto work = [&] {
    for (std::size_t index = next++; index < count; index = next++) job(index);
  };
  std::vector<std::future<void>> others;
  while (others.size() + 1 < std::min(count, usable_cores())) {
    others.push_back(std::async(std::launch::async, work));
  }
  work();
  for (auto& other : others) other.get();
}

}  // namespace opbridge
