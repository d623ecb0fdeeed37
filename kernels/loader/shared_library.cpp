#include "kernels/loader/shared_library.h"

#include <dlfcn.h>
#include <elf.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>

#include "kernels/base/error.h"

namespace opbridge {
namespace {

namespace fs = std::filesystem;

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

/// Makes `file` `size` bytes long, and goes to its end.
void skip_to(const File& file, std::size_t size) {
  if (ftruncate(file.descriptor(), static_cast<off_t>(size)) != 0 ||
      lseek(file.descriptor(), 0, SEEK_END) < 0) {
    refuse(file.name(), ": there is not enough memory to copy it.");
  }
}

template <class Record, class Change>
void edit(const File& file, const ElfNeed& need, const Change& change) {
  Record record{};
  file.read_at(need.record_offset, &record, sizeof(record));
  change(record);
  if (pwrite(file.descriptor(), &record, sizeof(record), static_cast<off_t>(need.record_offset)) !=
      sizeof(record)) {
    refuse(file.name(), ": there is not enough memory to copy it.");
  }
}

File redirected_copy(const LibraryImage& image, const Redirections& redirections) {
  File file = anonymous_file(image.name());
  file.write(image.pieces()[0]);
  skip_to(file, image.gap().offset + image.gap().size);
  file.write(image.pieces()[1]);
  // The dynamic linker does not search for a local symbol, or relocate an absolute one.
  for (const Redirections::Import& import : redirections.imports) {
    edit<Elf64_Sym>(file, import.symbol, [&](Elf64_Sym& symbol) {
      symbol.st_info = ELF64_ST_INFO(STB_LOCAL, STT_FUNC);
      symbol.st_shndx = SHN_ABS;
      symbol.st_value = reinterpret_cast<Elf64_Addr>(import.address);
    });
  }
  for (const ElfNeed& library : redirections.dropped_libraries) {
    edit<Elf64_Dyn>(file, library,
                    [](Elf64_Dyn& entry) { entry.d_tag = DT_CHECKSUM; });  // Ignored.
  }
  return file;
}

}  // namespace

LibraryImage::LibraryImage(std::string name) : file_(anonymous_file(std::move(name))) {}

LibraryImage::~LibraryImage() {
  if (!bytes_.empty()) munmap(const_cast<char*>(bytes_.data()), bytes_.size());
}

std::unique_ptr<LibraryImage> LibraryImage::read(const fs::path& path) {
  return read(Source::open(path), {}, path);
}

std::unique_ptr<LibraryImage> LibraryImage::copy(std::string_view bytes, std::string name) {
  return read(Source(bytes, std::move(name)), {});
}

std::unique_ptr<LibraryImage> LibraryImage::read(const Source& source, Gap gap,
                                                 const fs::path& path) {
  std::unique_ptr<LibraryImage> image(new LibraryImage(source.name()));
  if (!path.empty()) image->source_ = fs::canonical(path);
  // Anything else is refused when it is sealed, however large it is.
  if (source.starts_with(ELFMAG)) {
    const auto append = [&](std::string_view chunk) { image->file_.write(chunk); };
    source.slice(0, gap.offset).for_each_chunk(append);
    skip_to(image->file_, gap.offset + gap.size);
    source.slice(gap.offset, source.size() - gap.offset).for_each_chunk(append);
    image->gap_ = gap;
  }
  image->seal();
  return image;
}

void LibraryImage::leave_out(Gap gap) {
  if (gap.size == 0) return;
  if (fallocate(file_.descriptor(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                static_cast<off_t>(gap.offset), static_cast<off_t>(gap.size)) != 0) {
    refuse(name(), ": the system would not free part of its copy in memory.");
  }
  gap_ = gap;
}

void LibraryImage::seal() {
  if (const std::size_t size = file_.size(); size != 0) {
    void* mapping = mmap(nullptr, size, PROT_READ, MAP_SHARED, file_.descriptor(), 0);
    if (mapping == MAP_FAILED) refuse(name(), ": there is not enough memory to map it.");
    bytes_ = {static_cast<const char*>(mapping), size};
  }
  elf_ = read_elf(bytes_, name());
}

SharedLibrary::SharedLibrary(std::unique_ptr<const LibraryImage> image,
                             const Redirections& redirections)
    : image_(std::move(image)) {
  if (!redirections.imports.empty() || !redirections.dropped_libraries.empty()) {
    redirected_.emplace(redirected_copy(*image_, redirections));
  }
  const File& copy = redirected_ ? *redirected_ : image_->file_;
  // $ORIGIN only has a meaning for the file itself. The copy is named by process id so that a
  // debugger, for which "self" is another process, can read it too.
  const bool in_place = image_->elf().uses_origin && !image_->source_.empty() && !redirected_;
  const std::string path = fresh_spelling(in_place ? image_->source_
                                                   : fs::canonical("/proc/self") / "fd" /
                                                         std::to_string(copy.descriptor()));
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
