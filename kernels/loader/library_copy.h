// A copy of a library, changed for the dynamic linker's eyes only.
#pragma once

#include <elf.h>

#include <string>

#include "kernels/loader/shared_library.h"

namespace opbridge {

/// `path`, with `folder` wherever it says $ORIGIN.
[[nodiscard]] std::string with_origin(std::string path, const std::string& folder);

class LibraryCopy {
 public:
  /// Borrows `image`.
  explicit LibraryCopy(const LibraryImage& image);

  void redirect(const Redirections& redirections);

  /// Makes a variable that is unique in the process an ordinary one of this library.
  void unshare(const ElfNeed& variable);

  /// Writes `folder`, which holds neither ':' nor '$', wherever the library says $ORIGIN.
  void set_origin(const std::string& folder);

  /// Leaves only the list of libraries that it needs. It then defines nothing and runs nothing.
  void hollow_out();

  [[nodiscard]] File take() && { return std::move(file_); }

 private:
  template <class Record, class Change>
  void edit(std::size_t offset, const Change& change);
  template <class Change>
  void edit_dynamic_entries(const Change& change);
  /// Returns the address at which `bytes` will be mapped.
  Elf64_Addr append_segment(const std::string& bytes);

  const LibraryImage& image_;
  File file_;
};

}  // namespace opbridge
