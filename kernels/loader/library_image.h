// A read-only copy of a shared library's bytes, in a file that has no path.
#pragma once

#include <array>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "kernels/base/file.h"
#include "kernels/base/source.h"
#include "kernels/loader/elf.h"

namespace opbridge {

class LibraryImage {
 public:
  /// Bytes that are left out, such as embedded weights. They take no memory unless they are read,
  /// and then read as zeros.
  struct Gap {
    std::size_t offset = 0;
    std::size_t size = 0;
  };

  /// Each throws Error unless the bytes are a whole shared library for this processor.
  static std::unique_ptr<LibraryImage> read(const std::filesystem::path& path);
  /// `source` holds the bytes on both sides of the gap, joined. `path` gives $ORIGIN its meaning.
  static std::unique_ptr<LibraryImage> read(const Source& source, Gap gap,
                                            const std::filesystem::path& path = {});

  /// Frees the memory behind `gap`, which lies inside the image. At most once.
  void leave_out(Gap gap);

  LibraryImage(const LibraryImage&) = delete;
  LibraryImage& operator=(const LibraryImage&) = delete;
  ~LibraryImage();

  /// For messages: the path that it was read from, or the name that it was given.
  [[nodiscard]] const std::string& name() const { return name_; }
  /// Whether it was read from a file of its own, and not from a bundle.
  [[nodiscard]] bool has_file() const { return !folder_.empty(); }
  /// That file's folder, which is its $ORIGIN.
  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }
  [[nodiscard]] std::string_view bytes() const { return bytes_; }
  [[nodiscard]] std::string_view bytes(const ElfSection& section) const {
    return bytes_.substr(section.offset, section.size);
  }
  [[nodiscard]] const ElfInfo& elf() const { return elf_; }
  [[nodiscard]] Gap gap() const { return gap_; }
  /// The bytes before and after the gap.
  [[nodiscard]] std::array<std::string_view, 2> pieces() const {
    return {bytes_.substr(0, gap_.offset), bytes_.substr(gap_.offset + gap_.size)};
  }
  /// Another file that has no path, with the same gap.
  [[nodiscard]] File copy_to_file() const;

 private:
  friend class SharedLibrary;
  explicit LibraryImage(std::string name);
  void map();
  void unmap();

  std::string name_;
  /// SharedLibrary takes it. The mapping then keeps the bytes, without using up a descriptor.
  mutable std::optional<File> file_;
  std::filesystem::path folder_;
  std::string_view bytes_;
  Gap gap_;
  ElfInfo elf_;
};

}  // namespace opbridge
