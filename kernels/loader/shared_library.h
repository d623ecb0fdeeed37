// A shared library, mapped from a private copy of its bytes.
//
// The dynamic linker would hand back the old code for a file rebuilt at the same path, and the
// process would crash if a mapped file were overwritten. A copy has neither fault.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "kernels/base/file.h"
#include "kernels/loader/elf.h"

namespace opbridge {

/// A read-only copy of a library's bytes, in a file that has no path.
class LibraryImage {
 public:
  /// Both throw Error unless the bytes are a whole shared library for this processor.
  static std::unique_ptr<LibraryImage> read(const std::filesystem::path& path);
  static std::unique_ptr<LibraryImage> copy(std::string_view bytes, std::string name);

  LibraryImage(const LibraryImage&) = delete;
  LibraryImage& operator=(const LibraryImage&) = delete;
  ~LibraryImage();

  /// For messages: the path that it was read from, or the name that it was given.
  [[nodiscard]] const std::string& name() const { return file_.name(); }
  [[nodiscard]] std::string_view bytes() const { return bytes_; }
  [[nodiscard]] const ElfInfo& elf() const { return elf_; }

 private:
  friend class SharedLibrary;
  explicit LibraryImage(std::string name);
  void seal();

  File file_;
  std::filesystem::path source_;
  std::string_view bytes_;
  ElfInfo elf_;
};

class SharedLibrary {
 public:
  /// Runs the library's constructors. Throws Error if a dependency or a symbol is missing.
  explicit SharedLibrary(std::unique_ptr<const LibraryImage> image);
  SharedLibrary(const SharedLibrary&) = delete;
  SharedLibrary& operator=(const SharedLibrary&) = delete;
  ~SharedLibrary();

  [[nodiscard]] const LibraryImage& image() const { return *image_; }

  /// The address of one of the library's own exports, or null.
  [[nodiscard]] void* symbol(std::string_view name) const;

 private:
  std::unique_ptr<const LibraryImage> image_;
  void* handle_ = nullptr;
};

}  // namespace opbridge
