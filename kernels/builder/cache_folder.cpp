#include "kernels/builder/cache_folder.h"

#include <fcntl.h>
#include <pwd.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <vector>

#include "kernels/base/draft.h"
#include "kernels/base/error.h"
#include "kernels/base/file.h"

namespace opbridge {
namespace {

namespace fs = std::filesystem;

constexpr std::uint64_t kBlockBytes = 4096;
constexpr std::uint32_t kDefaultMegabytes = 1024;

std::string setting_of(const char* variable) {
  const char* value = std::getenv(variable);
  return value == nullptr ? "" : value;
}

/// Of this process's user, if `user` is empty.
std::string home_of(const std::string& user) {
  if (user.empty() && !setting_of("HOME").empty()) return setting_of("HOME");
  passwd record{};
  passwd* found = nullptr;
  std::vector<char> room(1 << 14);
  user.empty() ? getpwuid_r(geteuid(), &record, room.data(), room.size(), &found)
               : getpwnam_r(user.c_str(), &record, room.data(), room.size(), &found);
  if (found == nullptr) {
    refuse("there is no home folder ~", user, " for the compile cache. Set OPBRIDGE_CACHE_DIR to ",
           "a full path.");
  }
  return record.pw_dir;
}

fs::path chosen_folder() {
  std::string path = setting_of("OPBRIDGE_CACHE_DIR");
  if (path.empty()) {
    const std::string caches = setting_of("XDG_CACHE_HOME");
    path = (caches.empty() ? "~/.cache" : caches) + "/opbridge";
  }
  if (path.starts_with('~')) {
    const std::size_t end = std::min(path.find('/'), path.size());
    path.replace(0, end, home_of(path.substr(1, end - 1)));
  }
  return fs::absolute(path);
}

std::uint64_t chosen_megabytes() {
  const std::string text = setting_of("OPBRIDGE_CACHE_MAX_MB");
  std::uint32_t megabytes = kDefaultMegabytes;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), megabytes);
  if (!text.empty() && (error != std::errc() || *end != '\0')) {
    refuse("OPBRIDGE_CACHE_MAX_MB is '", text, "'. Set it to a whole number, or unset it.");
  }
  return megabytes;
}

/// The folder may hold other programs' files too, and those are never counted or removed.
bool has_cache_name(const fs::path& path, std::string_view extension) {
  const std::string stem = path.stem();
  return path.extension() == extension && stem.size() == 32 &&
         stem.find_first_not_of("0123456789abcdef") == std::string::npos;
}

/// A file, or a module's folder.
struct CacheItem {
  explicit CacheItem(const fs::path& path) : parts{path} {
    std::error_code gone;
    used = fs::last_write_time(path, gone);
    for (const fs::path& part : list_folder(path)) {
      is_building |= is_draft(part);
      if (part.filename() == "index" || part.filename() == "lock" || has_cache_name(part, ".so")) {
        parts.insert(parts.begin(), part);
      }
    }
    for (const fs::path& part : parts) {
      const std::uintmax_t bytes = fs::file_size(part, gone);
      blocks += gone ? 1 : (bytes + kBlockBytes - 1) / kBlockBytes;
    }
  }

  /// A folder comes after what it holds.
  std::vector<fs::path> parts;
  fs::file_time_type used;
  std::uint64_t blocks = 0;
  bool is_building = false;
};

std::vector<CacheItem> items_in(const fs::path& cache) {
  std::vector<CacheItem> items;
  for (const fs::path& path : list_folder(cache)) {
    std::error_code gone;
    if (!has_cache_name(path, "") || !fs::is_directory(fs::symlink_status(path, gone))) continue;
    if (!items.emplace_back(path).is_building) continue;
    remove_abandoned_drafts(path);
    items.back().is_building = CacheItem(path).is_building;
  }
  for (const auto& [folder, extension] : {std::pair{"images", ""}, {"sources", ".cpp"}}) {
    remove_abandoned_drafts(cache / folder);
    for (const fs::path& path : list_folder(cache / folder)) {
      if (has_cache_name(path, extension)) items.emplace_back(path);
    }
  }
  return items;
}

}  // namespace

CacheFolder::CacheFolder()
    : path_(chosen_folder()), most_blocks_((chosen_megabytes() << 20) / kBlockBytes) {}

void CacheFolder::mark_used(const fs::path& item) { utimensat(AT_FDCWD, item.c_str(), nullptr, 0); }

// Measuring a large cache takes longer than a build, so its size is tallied, as the length of a
// file. Appending needs no lock. The cache is measured when the tally is lost or passes the bound.
void CacheFolder::add(const fs::path& item) const {
  const fs::path usage = path_ / "usage";
  try {
    const File tally(open(usage.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666), usage);
    const bool is_lost = tally.size() == 0;
    tally.write(std::string(CacheItem(item).blocks, '.'));
    const std::size_t before = tally.size();
    if (!is_lost && before <= most_blocks_) return;
    const std::uint64_t left = trim(item);
    const std::size_t added_meanwhile = std::max(tally.size(), before) - before;
    std::error_code measured_next_time;
    fs::resize_file(usage, left + added_meanwhile, measured_next_time);
  } catch (const Error&) {
    static_cast<void>(trim(item));  // The tally is another user's, or the disk is full.
  }
}

std::uint64_t CacheFolder::trim(const fs::path& kept) const {
  std::vector<CacheItem> items = items_in(path_);
  std::ranges::sort(items, {}, &CacheItem::used);
  std::uint64_t blocks = 0;
  for (const CacheItem& item : items) blocks += item.blocks;
  // Well below the bound, so that many builds pass before the next measuring.
  const std::uint64_t goal = most_blocks_ - most_blocks_ / 5;
  for (const CacheItem& item : items) {
    if (blocks <= goal) break;
    if (item.is_building || item.parts.back() == kept) continue;
    std::error_code stays;
    for (const fs::path& part : item.parts) fs::remove(part, stays);
    if (!stays) blocks -= item.blocks;
  }
  return blocks;
}

}  // namespace opbridge
