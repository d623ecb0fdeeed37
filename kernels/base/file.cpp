#include "kernels/base/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <random>
#include <system_error>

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

}  // namespace

File::File(int descriptor, std::string name) : descriptor_(descriptor), name_(std::move(name)) {
  if (descriptor_ < 0) refuse_errno(name_, "open");
}

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

File File::open(const std::filesystem::path& path) {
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

std::string read_file(const std::filesystem::path& path) {
  const File file = File::open(path);
  std::string bytes(file.size(), '\0');
  file.read_at(0, bytes.data(), bytes.size());
  return bytes;
}

void replace_file(const std::filesystem::path& path, std::span<const std::string_view> pieces) {
  namespace fs = std::filesystem;
  std::error_code absent;
  const fs::file_status old = fs::status(path, absent);
  if (fs::exists(old) && !fs::is_regular_file(old)) {
    refuse(path.string(), ": it is not a regular file, so it cannot be replaced.");
  }
  const fs::path target = fs::exists(old) ? fs::canonical(path) : path;
  std::random_device random;
  const fs::path draft = target.parent_path() / concat(".opbridge-", random(), random());
  const File file(::open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666),
                  path.string());
  try {
    if (fs::exists(old)) fs::permissions(draft, old.permissions());
    for (const std::string_view piece : pieces) file.write(piece);
    if (fsync(file.descriptor()) != 0) refuse_errno(file.name(), "write");
    if (rename(draft.c_str(), target.c_str()) != 0) refuse_errno(file.name(), "replace");
  } catch (...) {
    unlink(draft.c_str());
    throw;
  }
}

}  // namespace opbridge
