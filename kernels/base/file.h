// Files, with errors that name them.
#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace opbridge {

/// Owns a file descriptor.
class File {
 public:
  /// Takes the result of a call such as `open`. Throws Error, naming `name`, if that failed.
  File(int descriptor, std::string name);
  File(File&& other) noexcept
      : descriptor_(std::exchange(other.descriptor_, -1)), name_(std::move(other.name_)) {}
  File& operator=(File&&) = delete;
  ~File();

  /// For reading. Refuses folders, pipes and devices, which could block for ever.
  static File open(const std::filesystem::path& path);

  [[nodiscard]] int descriptor() const { return descriptor_; }
  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] std::size_t size() const;

  /// Fills all of `destination`, or throws.
  void read_at(std::size_t offset, void* destination, std::size_t bytes) const;
  [[nodiscard]] std::string read_all() const;
  void write(std::string_view bytes) const;
  void write_at(std::size_t offset, std::string_view bytes) const;

 private:
  int descriptor_;
  std::string name_;
};

[[nodiscard]] std::string read_file(const std::filesystem::path& path);

/// What can be listed of the folder, which may be absent or changing.
[[nodiscard]] std::vector<std::filesystem::path> list_folder(const std::filesystem::path& folder);

/// Whether to search a folder for what killed writers left in it.
enum class OldDrafts { kRemove, kLeave };

/// Afterwards `path` holds all of `pieces`, or, if this throws or the process dies, what it held.
void replace_file(const std::filesystem::path& path, std::span<const std::string_view> pieces,
                  OldDrafts old_drafts = OldDrafts::kRemove);

}  // namespace opbridge
