// Content hashes, for checksums and cache keys. They detect accidents, not forgery.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace opbridge {

/// XXH64, as its specification defines it. Stored files depend on these values.
[[nodiscard]] std::uint64_t xxh64(std::string_view bytes, std::uint64_t seed = 0);

/// 128 bits as 32 hexadecimal digits: XXH64 with seed 0, then with seed 1.
[[nodiscard]] std::string digest_of(std::string_view bytes);

}  // namespace opbridge
