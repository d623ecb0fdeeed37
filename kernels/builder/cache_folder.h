// Where the compile cache is, and how it stays within its size.
//
//     <key>/index, <key>/<digest>.so, <key>/lock    a module
//     images/<key>                                  code for a GPU
//     sources/<digest>.cpp                          generated code, kept only to be read
//     usage                                         a byte for each 4 KiB that the others take
//
// Anything may be removed at any time, except from a module's folder while it holds a draft. So a
// reader works from a file that it has opened, and takes what it cannot open for a miss.
#pragma once

#include <cstdint>
#include <filesystem>

namespace opbridge {

class CacheFolder {
 public:
  /// $OPBRIDGE_CACHE_DIR, or else opbridge in $XDG_CACHE_HOME or ~/.cache, with a bound of
  /// $OPBRIDGE_CACHE_MAX_MB. Throws Error if those make no sense.
  CacheFolder();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

  /// Puts off the item's removal. Does nothing in a cache that cannot be written.
  static void mark_used(const std::filesystem::path& item);

  /// Counts an item that was just written. If the cache has outgrown its bound, removes the others
  /// that have gone unused for longest.
  void add(const std::filesystem::path& item) const;

 private:
  /// Returns the blocks that are left.
  [[nodiscard]] std::uint64_t trim(const std::filesystem::path& kept) const;

  std::filesystem::path path_;
  std::uint64_t most_blocks_;
};

}  // namespace opbridge
