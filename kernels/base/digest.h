// Content hashes, for checksums and cache keys. They detect accidents, not forgery.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

namespace opbridge {

/// XXH64, as its specification defines it. Stored files depend on these values.
[[nodiscard]] std::uint64_t xxh64(std::string_view bytes, std::uint64_t seed = 0);

/// The same hash, for bytes that arrive in pieces.
class Xxh64 {
 public:
  explicit Xxh64(std::uint64_t seed = 0);
  void add(std::string_view bytes);
  [[nodiscard]] std::uint64_t value() const;

 private:
  static constexpr std::size_t kStripe = 32;
  void take_stripes(std::string_view& bytes);

  std::array<std::uint64_t, 4> lanes_;
  std::uint64_t length_ = 0;
  /// Holds the last `length_ % kStripe` bytes.
  std::array<char, kStripe> rest_{};
};

/// 128 bits as 32 hexadecimal digits: XXH64 with seed 0, then with seed 1.
[[nodiscard]] std::string digest_of(std::string_view bytes);

}  // namespace opbridge
