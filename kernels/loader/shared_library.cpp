#include "kernels/loader/shared_library.h"

#include <dlfcn.h>
#include <elf.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>

#include "kernels/base/error.h"
#include "kernels/base/fork_gate.h"
#include "kernels/loader/library_copy.h"

namespace opbridge {
namespace {

namespace fs = std::filesystem;

/// How many libraries may keep a descriptor for a debugger's sake.
constexpr int kMostDebugged = 16;
std::atomic<int> debugged_count = 0;

/// A path to an open file that this process has not used. The dynamic linker matches libraries and
/// folders by name first, and a descriptor's number is used again. It names the process by id so
/// that a debugger, for which "self" is another process, can follow it too.
std::string fresh_path(const File& file) {
  static std::atomic<std::uint64_t> counter = 1;
  std::string path = fs::canonical("/proc/self") / "fd";
  for (std::uint64_t bits = counter++; bits != 0; bits >>= 1) path += bits & 1 ? "/." : "//.";
  return path + "/" + std::to_string(file.descriptor());
}

File anonymous_file(const std::string& name) {
  const std::string label = fs::path(name).filename().string().substr(0, 200);
  return {memfd_create(label.c_str(), MFD_CLOEXEC), name};
}

/// Makes `file` `size` bytes long, and goes to its end.
void skip_to(const File& file, std::size_t size) {
  if (ftruncate(file.descriptor(), static_cast<off_t>(size)) != 0 ||
      lseek(file.descriptor(), 0, SEEK_END) < 0) {
    refuse(file.name(), ": there is not enough memory to copy it.");
  }
}

}  // namespace

LibraryImage::LibraryImage(std::string name)
    : name_(std::move(name)), file_(anonymous_file(name_)) {}

LibraryImage::~LibraryImage() { unmap(); }

std::unique_ptr<LibraryImage> LibraryImage::read(const fs::path& path) {
  return read(Source::open(path), {}, path);
}

std::unique_ptr<LibraryImage> LibraryImage::read(const Source& source, Gap gap,
                                                 const fs::path& path) {
  std::unique_ptr<LibraryImage> image(new LibraryImage(source.name()));
  if (!path.empty()) {
    std::error_code removed_meanwhile;
    const fs::path real = fs::canonical(path, removed_meanwhile);
    image->folder_ = (removed_meanwhile ? fs::absolute(path) : real).parent_path();
  }
  // Anything else is refused below, however large it is.
  if (source.starts_with(ELFMAG)) {
    const auto append = [&](std::string_view chunk) { image->file_->write(chunk); };
    source.slice(0, gap.offset).for_each_chunk(append);
    skip_to(*image->file_, gap.offset + gap.size);
    source.slice(gap.offset, source.size() - gap.offset).for_each_chunk(append);
    image->gap_ = gap;
  }
  image->map();
  image->elf_ = read_elf(image->bytes_, image->name_);
  return image;
}

// By copying the rest, since some sandboxes cannot punch a hole in a file.
void LibraryImage::leave_out(Gap gap) {
  if (gap.size == 0) return;
  gap_ = gap;
  file_.emplace(copy_to_file());
  unmap();
  map();
}

File LibraryImage::copy_to_file() const {
  File file = anonymous_file(name_);
  file.write(pieces()[0]);
  skip_to(file, gap_.offset + gap_.size);
  file.write(pieces()[1]);
  return file;
}

void LibraryImage::map() {
  const std::size_t size = file_->size();
  if (size == 0) return;
  void* mapping = mmap(nullptr, size, PROT_READ, MAP_SHARED, file_->descriptor(), 0);
  if (mapping == MAP_FAILED) refuse(name_, ": there is not enough memory to map it.");
  bytes_ = {static_cast<const char*>(mapping), size};
}

void LibraryImage::unmap() {
  if (!bytes_.empty()) munmap(const_cast<char*>(bytes_.data()), bytes_.size());
  bytes_ = {};
}

SharedLibrary::SharedLibrary(std::unique_ptr<const LibraryImage> image,
                             const Redirections& redirections)
    : image_(std::move(image)) {
  const ForkGate gate;
  const ElfInfo& elf = image_->elf();
  File plain = std::move(*image_->file_);
  if (redirections.imports.empty() && redirections.dropped_libraries.empty() &&
      elf.origin_paths.empty() && elf.unique_variables.empty()) {
    load(std::move(plain));
    return;
  }
  // g++ makes inline variables, and the statics of templates and inline functions, unique in the
  // process, so a rebuilt module would get those of its first build. Only those that a library it
  // links also defines are meant to be shared.
  const Handle linked = elf.unique_variables.empty() ? Handle() : load_linked(redirections);
  LibraryCopy copy = adapted_copy(redirections);
  for (const ElfNeed& variable : elf.unique_variables) {
    if (!linked || dlsym(linked.get(), variable.name.c_str()) == nullptr) copy.unshare(variable);
  }
  load(std::move(copy).take());
}

SharedLibrary::~SharedLibrary() {
  if (debugged_) --debugged_count;
}

void SharedLibrary::Unload::operator()(void* handle) const {
  const ForkGate gate;
  dlclose(handle);
}

LibraryCopy SharedLibrary::adapted_copy(const Redirections& redirections) {
  LibraryCopy copy(*image_);
  copy.redirect(redirections);
  if (image_->elf().origin_paths.empty() || !image_->has_file()) return copy;
  const std::string folder = image_->folder_;
  if (!origin_ && folder.find_first_of(":$") != std::string::npos) {
    origin_.emplace(open(folder.c_str(), O_PATH | O_CLOEXEC), folder);
  }
  copy.set_origin(origin_ ? fresh_path(*origin_) : folder);
  return copy;
}

SharedLibrary::Handle SharedLibrary::load_linked(const Redirections& redirections) {
  LibraryCopy copy = adapted_copy(redirections);
  copy.hollow_out();
  const File file = std::move(copy).take();
  return Handle(dlopen(fresh_path(file).c_str(), RTLD_NOW | RTLD_LOCAL));
}

void SharedLibrary::load(File file) {
  const std::string path = fresh_path(file);
  handle_.reset(dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL));
  if (!handle_) {
    std::string_view reason = dlerror();
    if (reason.starts_with(path + ": ")) reason.remove_prefix(path.size() + 2);
    refuse(image_->name(), ": cannot load it: ", reason, ".\n  Link the module against what it ",
           "needs, and put those libraries on the search path.");
  }
  if (image_->elf().section(".debug_info") == nullptr || debugged_count >= kMostDebugged) return;
  debugged_.emplace(std::move(file));
  ++debugged_count;
}

void* SharedLibrary::symbol(std::string_view name) const {
  const auto& exports = image_->elf().exports;
  const auto found = exports.find(name);
  return found == exports.end() ? nullptr : dlsym(handle_.get(), found->first.c_str());
}

}  // namespace opbridge
