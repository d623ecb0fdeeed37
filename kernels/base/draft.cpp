#include "kernels/base/draft.h"

#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <fstream>
#include <random>

#include "kernels/base/digest.h"
#include "kernels/base/error.h"
#include "kernels/base/file.h"

namespace opbridge {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kDraftPrefix = ".opbridge-";

/// How the drafts start of all processes that know each other by the same ids. Empty if the system
/// does not say which those are.
std::string local_prefix() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code unknown;
  const fs::path process_ids = fs::read_symlink("/proc/self/ns/pid", unknown);
  if (boot.empty() || unknown) return "";
  return concat(kDraftPrefix, digest_of(boot + process_ids.string()).substr(0, 16), "-");
}

bool has_dead_owner(const std::string& name) {
  const std::string prefix = local_prefix();
  if (prefix.empty() || !name.starts_with(prefix)) return false;
  const auto owner = static_cast<pid_t>(std::strtol(name.c_str() + prefix.size(), nullptr, 10));
  return owner > 0 && kill(owner, 0) != 0 && errno == ESRCH;
}

bool is_a_day_old(const fs::path& path) {
  std::error_code gone;
  const fs::file_time_type written = fs::last_write_time(path, gone);
  return !gone && written < fs::file_time_type::clock::now() - std::chrono::hours(24);
}

}  // namespace

fs::path draft_in(const fs::path& folder) {
  const std::string prefix = local_prefix();
  std::random_device random;
  return folder / concat(prefix.empty() ? kDraftPrefix : prefix, getpid(), "-", random(), random());
}

bool is_draft(const fs::path& path) {
  const std::string name = path.filename().string();
  return name.starts_with(kDraftPrefix) && name.size() > kDraftPrefix.size() + 10 &&
         name.find_first_not_of("0123456789abcdef-", kDraftPrefix.size()) == std::string::npos;
}

void remove_abandoned_drafts(const fs::path& folder) {
  for (const fs::path& path : list_folder(folder)) {
    if (!is_draft(path) || !(has_dead_owner(path.filename()) || is_a_day_old(path))) continue;
    std::error_code left;
    fs::remove_all(path, left);
  }
}

}  // namespace opbridge
