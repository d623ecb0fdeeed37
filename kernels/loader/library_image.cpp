#include "kernels/loader/library_image.h"

#include <elf.h>
#include <sys/mman.h>
#include <unistd.h>

#include "kernels/base/error.h"

namespace opbridge {
namespace {

namespace fs = std::filesystem;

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

}  // namespace opbridge
