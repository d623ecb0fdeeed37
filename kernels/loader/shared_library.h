// A shared library, mapped from a private copy of its bytes.
//
// The dynamic linker would hand back the old code for a file rebuilt at the same path, and the
// process would crash if a mapped file were overwritten. A copy has neither fault.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/loader/library_image.h"

namespace opbridge {

/// Settles some of a library's needs for that library alone, before its constructors run. Nothing
/// enters the process's global symbols, and nothing there can take these names' place.
struct Redirections {
  struct Import {
    ElfNeed symbol;
    const void* address;
  };

  std::vector<Import> imports;
  std::vector<ElfNeed> dropped_libraries;
};

class LibraryCopy;

class SharedLibrary {
 public:
  /// Runs the library's constructors. Throws Error if a dependency or a symbol is missing.
  explicit SharedLibrary(std::unique_ptr<const LibraryImage> image,
                         const Redirections& redirections = {});
  SharedLibrary(const SharedLibrary&) = delete;
  SharedLibrary& operator=(const SharedLibrary&) = delete;
  ~SharedLibrary();

  [[nodiscard]] const LibraryImage& image() const { return *image_; }

  /// The address of one of the library's own exports, or null.
  [[nodiscard]] void* symbol(std::string_view name) const;

 private:
  struct Unload {
    void operator()(void* handle) const;
  };
  using Handle = std::unique_ptr<void, Unload>;

  LibraryCopy adapted_copy(const Redirections& redirections);
  /// Loads only the libraries that this one links. Null if they do not load without it.
  Handle load_linked(const Redirections& redirections);
  void load(File file);

  std::unique_ptr<const LibraryImage> image_;
  /// The folder that $ORIGIN means, if a search path cannot spell its name.
  std::optional<File> origin_;
  /// The file that was loaded, if it has debugging information that a debugger may come to read.
  std::optional<File> debugged_;
  Handle handle_;
};

}  // namespace opbridge
