// Reads what a shared library offers and needs, without running any of it.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <string>
#include <string_view>

namespace opbridge {

struct ElfSymbol {
  bool is_function = false;
  std::size_t size = 0;
};

struct ElfInfo {
  /// The library's own exports, never those of the libraries that it links.
  std::map<std::string, ElfSymbol, std::less<>> exports;
  /// Whether it finds its dependencies relative to its own folder.
  bool uses_origin = false;
};

/// Throws Error, naming `name`, unless `image` is a whole shared library for this processor.
/// The dynamic linker would crash on a truncated one.
[[nodiscard]] ElfInfo read_elf(std::string_view image, const std::string& name);

}  // namespace opbridge
