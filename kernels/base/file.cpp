#include "kernels/base/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "kernels/base/draft.h"
#include "kernels/base/error.h"

namespace opbridge {
namespace {

[[noreturn]] void refuse_errno(const std::string& name, const char* action) {
  refuse(name, ": cannot ", action, " it: ", std::generic_category().message(errno), ".");
}

struct stat status_of(const File& file) {
  struct stat status{};
  if (fstat(file.descriptor(), &status) != 0) refuse_errno(file.name(), "examine");
  return status;
}

std::string path_to(int descriptor) { return "/proc/self/fd/" + std::to_string(descriptor); }

/// A file in `folder` that has no name yet, and so dies with the process. Negative if the file
/// system has none such, or it could not be named later.
int open_nameless(const std::filesystem::path& folder) {
  if (access("/proc/self/fd", F_OK) != 0) return -1;
  return ::open(folder.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666);
}

void fill(const File& file, std::span<const std::string_view> pieces,
          const std::filesystem::file_status& old) {
  if (exists(old)) fchmod(file.descriptor(), static_cast<mode_t>(old.permissions()));
  for (const std::string_view piece : pieces) file.write(piece);
  if (fsync(file.descriptor()) != 0) refuse_errno(file.name(), "write");
}

void write_draft(const std::filesystem::path& draft, std::span<const std::string_view> pieces,
                 const std::filesystem::file_status& old, const std::string& name) {
  if (const int nameless = open_nameless(draft.parent_path()); nameless >= 0) {
    const File file(nameless, name);
    fill(file, pieces, old);
    const std::string path = path_to(nameless);
    if (linkat(AT_FDCWD, path.c_str(), AT_FDCWD, draft.c_str(), AT_SYMLINK_FOLLOW) == 0) return;
  }
  fill({::open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666), name}, pieces, old);
}

void check_name(const std::filesystem::path& path) {
  if (path.native().find('\0') == std::string::npos) return;
  refuse(path.c_str(), ": the path goes on after a NUL character, which no file's name has.");
}

}  // namespace

File::File(int descriptor, std::string name) : descriptor_(descriptor), name_(std::move(name)) {
  if (descriptor_ < 0) refuse_errno(name_, "open");
}

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

File File::open(const std::filesystem::path& path) {
  check_name(path);
  std::string name = path.string();
  File file(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK), std::move(name));
  if (!S_ISREG(status_of(file).st_mode)) refuse(file.name(), ": it is not a regular file.");
  return file;
}

std::size_t File::size() const { return static_cast<std::size_t>(status_of(*this).st_size); }

void File::read_at(std::size_t offset, void* destination, std::size_t bytes) const {
  for (std::size_t done = 0; done < bytes;) {
    const ssize_t count = pread(descriptor_, static_cast<char*>(destination) + done, bytes - done,
                                static_cast<off_t>(offset + done));
    if (count == 0) refuse(name_, ": it ends at byte ", offset + done, ", so it is cut short.");
    if (count < 0 && errno != EINTR) refuse_errno(name_, "read");
    if (count > 0) done += static_cast<std::size_t>(count);
  }
}

void File::write(std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = ::write(descriptor_, bytes.data(), bytes.size());
    if (count < 0 && errno != EINTR) refuse_errno(name_, "write");
    if (count > 0) bytes.remove_prefix(static_cast<std::size_t>(count));
  }
}

void File::write_at(std::size_t offset, std::string_view bytes) const {
  if (lseek(descriptor_, static_cast<off_t>(offset), SEEK_SET) < 0) refuse_errno(name_, "write");
  write(bytes);
}

std::string File::read_all() const {
  std::string bytes(size(), '\0');
  read_at(0, bytes.data(), bytes.size());
  return bytes;
}

std::string read_file(const std::filesystem::path& path) { return File::open(path).read_all(); }

std::vector<std::filesystem::path> list_folder(const std::filesystem::path& folder) {
  std::vector<std::filesystem::path> paths;
  std::error_code failed;
  for (std::filesystem::directory_iterator at(folder, failed); !failed && at != end(at);
       at.increment(failed)) {
    paths.push_back(at->path());
  }
  return paths;
}

void replace_file(const std::filesystem::path& path, std::span<const std::string_view> pieces,
                  OldDrafts old_drafts) {
  namespace fs = std::filesystem;
  check_name(path);
  std::error_code absent;
  const fs::file_status old = fs::status(path, absent);
  if (fs::exists(old) && !fs::is_regular_file(old)) {
    refuse(path.string(), ": it is not a regular file, so it cannot be replaced.");
  }
  const fs::path target = fs::exists(old) ? fs::canonical(path) : path;
  const fs::path folder = target.has_parent_path() ? target.parent_path() : ".";
  if (old_drafts == OldDrafts::kRemove) remove_abandoned_drafts(folder);
  const fs::path draft = draft_in(folder);
  const std::string name = path.string();
  try {
    write_draft(draft, pieces, old, name);
    if (rename(draft.c_str(), target.c_str()) != 0) refuse_errno(name, "replace");
  } catch (...) {
    unlink(draft.c_str());
    throw;
  }
}

}  // namespace opbridge
