// A range of bytes in a file or in memory, read piece by piece, so that a large file is never held.
#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "kernels/base/file.h"

namespace opbridge {

/// Cheap to copy. Every copy and slice keeps the file open.
class Source {
 public:
  static Source open(const std::filesystem::path& path);
  explicit Source(File file);
  /// Borrows `bytes`.
  Source(std::string_view bytes, std::string name);

  [[nodiscard]] const std::string& name() const { return origin_->name; }
  [[nodiscard]] std::size_t size() const { return size_; }
  /// Otherwise it lasts only as long as the memory that it borrows.
  [[nodiscard]] bool is_in_file() const { return origin_->file || origin_->mapping; }
  /// Where this range starts in the whole, for messages.
  [[nodiscard]] std::size_t start() const { return start_; }

  /// These throw Error if they would pass the end.
  [[nodiscard]] Source slice(std::size_t offset, std::size_t size) const;
  void read(std::size_t offset, void* destination, std::size_t bytes) const;

  /// The same range, holding its file by a mapping, if it can, so that no descriptor is used up.
  [[nodiscard]] Source without_descriptor() const;

  [[nodiscard]] std::string read_all() const;
  [[nodiscard]] bool starts_with(std::string_view prefix) const;
  void for_each_chunk(const std::function<void(std::string_view)>& take) const;

 private:
  struct Origin {
    std::string name;
    std::string_view memory;
    std::unique_ptr<const File> file;
    /// Of the file from its start.
    std::shared_ptr<char> mapping;
  };

  void check_range(std::size_t offset, std::size_t size) const;

  std::size_t start_ = 0;
  std::size_t size_;
  std::shared_ptr<const Origin> origin_;
};

}  // namespace opbridge
