#include "kernels/base/source.h"

#include <sys/mman.h>

#include <algorithm>
#include <utility>

#include "kernels/base/error.h"

namespace opbridge {
namespace {

/// By way of the kernel, which reports a file that has shrunk. Touching the memory would crash.
void read_mapped(char* mapping, std::size_t offset, char* destination, std::size_t bytes,
                 const std::string& name) {
  constexpr std::size_t kStep = std::size_t{1} << 20;
  const File relay(memfd_create("relay", MFD_CLOEXEC), name);
  for (std::size_t done = 0; done < bytes; done += kStep) {
    const std::size_t at = offset + done;
    const std::size_t count = std::min(kStep, bytes - done);
    relay.write_at(0, {mapping + at, count});
    relay.read_at(0, destination + done, count);
    madvise(mapping + (at - at % kStep), at % kStep + count, MADV_DONTNEED);
  }
}

}  // namespace

Source Source::open(const std::filesystem::path& path) { return Source(File::open(path)); }

Source::Source(File file)
    : size_(file.size()),
      origin_(new Origin{file.name(), {}, std::make_unique<const File>(std::move(file))}) {}

Source::Source(std::string_view bytes, std::string name)
    : size_(bytes.size()), origin_(new Origin{std::move(name), bytes, nullptr}) {}

void Source::check_range(std::size_t offset, std::size_t size) const {
  if (offset <= size_ && size <= size_ - offset) return;
  refuse(name(), ": it is cut short or damaged: ", size, " bytes at byte ", start_ + offset,
         " would pass the end, at byte ", start_ + size_, ". Copy or write it again.");
}

Source Source::slice(std::size_t offset, std::size_t size) const {
  check_range(offset, size);
  Source part = *this;
  part.start_ += offset;
  part.size_ = size;
  return part;
}

void Source::read(std::size_t offset, void* destination, std::size_t bytes) const {
  check_range(offset, bytes);
  if (origin_->file) {
    origin_->file->read_at(start_ + offset, destination, bytes);
  } else if (origin_->mapping) {
    read_mapped(origin_->mapping.get(), start_ + offset, static_cast<char*>(destination), bytes,
                name());
  } else {
    origin_->memory.copy(static_cast<char*>(destination), bytes, start_ + offset);
  }
}

Source Source::without_descriptor() const {
  if (!origin_->file) return *this;
  const std::size_t end = start_ + size_;
  void* address = mmap(nullptr, end, PROT_READ, MAP_PRIVATE, origin_->file->descriptor(), 0);
  if (address == MAP_FAILED) return *this;
  const std::shared_ptr<char> mapping(static_cast<char*>(address),
                                      [end](char* start) { munmap(start, end); });
  Source mapped = *this;
  mapped.origin_ = std::make_shared<const Origin>(Origin{name(), {}, nullptr, mapping});
  return mapped;
}

std::string Source::read_all() const {
  std::string bytes(size_, '\0');
  read(0, bytes.data(), size_);
  return bytes;
}

bool Source::starts_with(std::string_view prefix) const {
  return size_ >= prefix.size() && slice(0, prefix.size()).read_all() == prefix;
}

void Source::for_each_chunk(const std::function<void(std::string_view)>& take) const {
  constexpr std::size_t kChunk = std::size_t{1} << 18;
  std::string chunk;
  for (std::size_t done = 0; done < size_; done += chunk.size()) {
    chunk.resize(std::min(kChunk, size_ - done));
    read(done, chunk.data(), chunk.size());
    take(chunk);
  }
}

}  // namespace opbridge
