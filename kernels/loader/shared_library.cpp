#include "kernels/loader/shared_library.h"

#include <dlfcn.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>

#include "kernels/base/error.h"

namespace opbridge {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kCopyChunk = std::size_t{1} << 20;

/// A spelling of `path` that this process has not used. The dynamic linker matches libraries by
/// name first, and remembers the names of those that cannot be unloaded.
std::string fresh_spelling(const fs::path& path) {
  static std::atomic<std::uint64_t> counter = 1;
  std::string spelling = path.parent_path().string();
  for (std::uint64_t bits = counter++; bits != 0; bits >>= 1) spelling += bits & 1 ? "/." : "//.";
  return spelling + "/" + path.filename().string();
}

File anonymous_file(std::string name) {
  const std::string label = fs::path(name).filename().string().substr(0, 200);
  return {memfd_create(label.c_str(), MFD_CLOEXEC), std::move(name)};
}

}  // namespace

LibraryImage::LibraryImage(std::string name) : file_(anonymous_file(std::move(name))) {}

LibraryImage::~LibraryImage() {
  if (!bytes_.empty()) munmap(const_cast<char*>(bytes_.data()), bytes_.size());
}

std::unique_ptr<LibraryImage> LibraryImage::read(const fs::path& path) {
  const File source = File::open(path);
  std::unique_ptr<LibraryImage> image(new LibraryImage(source.name()));
  image->source_ = fs::canonical(path);
  std::string chunk;
  for (std::size_t done = 0, size = source.size(); done < size; done += chunk.size()) {
    chunk.resize(std::min(kCopyChunk, size - done));
    source.read_at(done, chunk.data(), chunk.size());
    image->file_.write(chunk);
    if (done == 0 && !chunk.starts_with("\177ELF")) break;  // Refused below, however large it is.
  }
  image->seal();
  return image;
}

std::unique_ptr<LibraryImage> LibraryImage::copy(std::string_view bytes, std::string name) {
  std::unique_ptr<LibraryImage> image(new LibraryImage(std::move(name)));
  image->file_.write(bytes);
  image->seal();
  return image;
}

void LibraryImage::seal() {
  if (const std::size_t size = file_.size(); size != 0) {
    void* mapping = mmap(nullptr, size, PROT_READ, MAP_SHARED, file_.descriptor(), 0);
    if (mapping == MAP_FAILED) refuse(name(), ": there is not enough memory to map it.");
    bytes_ = {static_cast<const char*>(mapping), size};
  }
  elf_ = read_elf(bytes_, name());
}

SharedLibrary::SharedLibrary(std::unique_ptr<const LibraryImage> image) : image_(std::move(image)) {
  // $ORIGIN only has a meaning for the file itself. The copy is named by process id so that a
  // debugger, for which "self" is another process, can read it too.
  const bool in_place = image_->elf().uses_origin && !image_->source_.empty();
  const std::string path = fresh_spelling(
      in_place ? image_->source_
               : fs::canonical("/proc/self") / "fd" / std::to_string(image_->file_.descriptor()));
  handle_ = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle_ != nullptr) return;
  std::string_view reason = dlerror();
  if (reason.starts_with(path + ": ")) reason.remove_prefix(path.size() + 2);
  refuse(image_->name(), ": cannot load it: ", reason,
         ".\n  Link the module against what it needs, and put those libraries on the search path.");
}

SharedLibrary::~SharedLibrary() { dlclose(handle_); }

void* SharedLibrary::symbol(std::string_view name) const {
  const auto& exports = image_->elf().exports;
  const auto found = exports.find(name);
  return found == exports.end() ? nullptr : dlsym(handle_, found->first.c_str());
}

}  // namespace opbridge
