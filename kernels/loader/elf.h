// Reads what a shared library offers and needs, without running any of it.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace opbridge {

struct ElfSymbol {
  bool is_function = false;
  std::size_t size = 0;
  /// Where its bytes are in the file. Empty for a variable that has none there.
  std::optional<std::size_t> offset;
};

/// Something that the dynamic linker must find for the library.
struct ElfNeed {
  std::string name;
  /// Where the Elf64_Sym or Elf64_Dyn that asks for it is in the file.
  std::size_t record_offset = 0;
};

/// A part of the file.
struct ElfSection {
  std::string name;
  std::size_t offset = 0;
  std::size_t size = 0;
  bool is_code = false;
};

struct ElfInfo {
  /// The first with that name, or null.
  [[nodiscard]] const ElfSection* section(std::string_view name) const;

  /// The library's own exports, never those of the libraries that it links.
  std::map<std::string, ElfSymbol, std::less<>> exports;
  std::vector<ElfNeed> imports;
  std::vector<ElfNeed> libraries;
  /// The exports of which the dynamic linker keeps one for the whole process (STB_GNU_UNIQUE).
  std::vector<ElfNeed> unique_variables;
  /// The folders where it looks for those libraries, separated by colons.
  std::string search_path;
  /// The search paths and libraries that are given relative to its own folder.
  std::vector<ElfNeed> origin_paths;
  /// Those that have bytes in the file.
  std::vector<ElfSection> sections;
  /// The dynamic linker's table of entries, and the strings that they refer to.
  ElfSection dynamic;
  ElfSection dynamic_strings;
};

/// Throws Error, naming `name`, unless `image` is a whole shared library for this processor.
/// The dynamic linker would crash on a truncated one.
[[nodiscard]] ElfInfo read_elf(std::string_view image, const std::string& name);

}  // namespace opbridge
