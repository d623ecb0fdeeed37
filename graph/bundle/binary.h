// The encoding that TVM's binary files and our bundles share: little-endian numbers with no
// padding, and a 64-bit count before each string and list.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "kernels/base/error.h"
#include "kernels/base/source.h"

namespace opbridge {

/// Checks every count against the bytes that remain before anything is allocated. Each `what` names
/// the field in errors.
class BinaryReader {
 public:
  explicit BinaryReader(Source source) : source_(std::move(source)) {}

  template <class Number = std::uint64_t>
  [[nodiscard]] Number number(const char* what) {
    Number value{};
    read(&value, sizeof(value), what);
    return value;
  }

  /// The length of a list whose items take at least `item_bytes` each.
  [[nodiscard]] std::size_t count(std::size_t item_bytes, const char* what);
  [[nodiscard]] std::string name(const char* what);
  [[nodiscard]] std::vector<std::string> names(const char* what);

  /// These two pass over bytes without reading them. The second takes a count first.
  Source skip(std::uint64_t bytes, const char* what);
  Source skip_string(const char* what) { return skip(number(what), what); }

  [[nodiscard]] const Source& source() const { return source_; }
  [[nodiscard]] std::size_t position() const { return position_; }
  [[nodiscard]] std::size_t remaining() const { return source_.size() - position_; }
  void expect_end() const;

  /// Throws Error, with the position of the field that was last read.
  template <class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    refuse(source_.name(), ": at byte ", source_.start() + field_, ": ", parts...);
  }

 private:
  void advance(std::uint64_t bytes, const char* what);
  void read(void* destination, std::size_t bytes, const char* what);

  Source source_;
  std::size_t position_ = 0;
  std::size_t field_ = 0;
  /// A copy of the bytes from `window_start_`, which saves a system call for each field.
  std::string window_;
  std::size_t window_start_ = 0;
};

/// Collects a file as a list of pieces, so that large data is not copied on its way out.
class BinaryWriter {
 public:
  template <class Number = std::uint64_t>
  void number(std::type_identity_t<Number> value) {
    copy({reinterpret_cast<const char*>(&value), sizeof(value)});
  }

  void string(std::string_view text);
  void copy(std::string_view bytes);
  /// `bytes` must outlive the writer.
  void borrow(std::string_view bytes);

  /// Valid until the next write.
  [[nodiscard]] std::vector<std::string_view> pieces() const;
  [[nodiscard]] std::string joined() const;

 private:
  struct Piece {
    std::string owned;
    std::string_view borrowed;
  };

  std::vector<Piece> pieces_;
};

}  // namespace opbridge
