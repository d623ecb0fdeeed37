// A saved graph: a versioned file of named, checksummed sections. docs/formats.md has the layout.
// The bundle's kind says what the sections mean.
#pragma once

#include <cstdint>
#include <deque>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "graph/bundle/binary.h"
#include "kernels/loader/shared_library.h"

namespace opbridge {

inline constexpr std::string_view kBundleMagic = "OPBRIDGE";
inline constexpr std::uint64_t kBundleVersion = 1;

/// The section that holds a graph's weights, as a params dictionary.
inline constexpr std::string_view kWeightsSection = "weights";

/// A section that stays in the file that it was opened from.
struct StoredSection {
  Source source;
  std::uint64_t checksum = 0;
};

/// Both throw Error if the file has changed.
void check_unchanged(const StoredSection& stored);
[[nodiscard]] std::string read_again(const StoredSection& stored);

class BundleWriter {
 public:
  explicit BundleWriter(std::string_view kind) : kind_(kind) {}

  /// The section's writer, valid for as long as this is.
  BinaryWriter& section(std::string_view name);

  /// Reads the section only if its bytes are asked for, and throws Error then if they have changed.
  void forward(std::string_view name, const StoredSection& stored);

  /// Borrows the image's bytes.
  void add_module(std::size_t number, const LibraryImage& image);

  /// The start of the file. It holds every section's checksum, so it identifies the content.
  [[nodiscard]] std::string header() const;
  [[nodiscard]] std::string bytes() const;
  /// Leaves the old file whole if it fails.
  void save(const std::filesystem::path& path) const;

 private:
  /// The pieces of the whole file. They borrow from `held`.
  [[nodiscard]] std::vector<std::string_view> pieces(std::deque<std::string>& held) const;

  std::string kind_;
  std::map<std::string, std::variant<BinaryWriter, StoredSection>, std::less<>> sections_;
};

class Bundle {
 public:
  using Sections = std::map<std::string, Source, std::less<>>;

  /// Checks the version and every checksum. The sections stay in `source`.
  explicit Bundle(const Source& source);

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] const std::string& kind() const { return kind_; }
  [[nodiscard]] const Sections& sections() const { return sections_; }

  /// These throw Error if it is absent.
  [[nodiscard]] const Source& section(std::string_view name) const;
  [[nodiscard]] StoredSection stored(std::string_view name) const;
  [[nodiscard]] std::unique_ptr<LibraryImage> module(std::size_t number) const;

 private:
  std::string name_;
  std::string kind_;
  Sections sections_;
  std::map<std::string, std::uint64_t> checksums_;
};

}  // namespace opbridge
