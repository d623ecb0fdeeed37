#include "kernels/base/digest.h"

#include <array>
#include <bit>
#include <cinttypes>
#include <cstdio>
#include <cstring>

namespace opbridge {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr std::uint64_t kPrime1 = 0x9E3779B185EBCA87;
constexpr std::uint64_t kPrime2 = 0xC2B2AE3D27D4EB4F;
constexpr std::uint64_t kPrime3 = 0x165667B19E3779F9;
constexpr std::uint64_t kPrime4 = 0x85EBCA77C2B2AE63;
constexpr std::uint64_t kPrime5 = 0x27D4EB2F165667C5;

template <class Word>
std::uint64_t take(std::string_view& bytes) {
  Word word{};
  std::memcpy(&word, bytes.data(), sizeof(word));
  bytes.remove_prefix(sizeof(word));
  return word;
}

std::uint64_t mix(std::uint64_t lane, std::uint64_t word) {
  return std::rotl(lane + word * kPrime2, 31) * kPrime1;
}

std::uint64_t merge(const std::array<std::uint64_t, 4>& lanes) {
  std::uint64_t hash = std::rotl(lanes[0], 1) + std::rotl(lanes[1], 7) + std::rotl(lanes[2], 12) +
                       std::rotl(lanes[3], 18);
  for (const std::uint64_t lane : lanes) hash = (hash ^ mix(0, lane)) * kPrime1 + kPrime4;
  return hash;
}

}  // namespace

Xxh64::Xxh64(std::uint64_t seed)
    : lanes_{seed + kPrime1 + kPrime2, seed + kPrime2, seed, seed - kPrime1} {}

void Xxh64::take_stripes(std::string_view& bytes) {
  std::array lanes = lanes_;  // A copy, which `bytes` cannot alias, stays in registers.
  while (bytes.size() >= kStripe) {
    for (std::uint64_t& lane : lanes) lane = mix(lane, take<std::uint64_t>(bytes));
  }
  lanes_ = lanes;
}

void Xxh64::add(std::string_view bytes) {
  const std::size_t kept = length_ % kStripe;
  length_ += bytes.size();
  if (kept != 0) {
    const std::size_t added = bytes.copy(&rest_[kept], kStripe - kept);
    bytes.remove_prefix(added);
    std::string_view stripe(rest_.data(), kept + added);
    take_stripes(stripe);
  }
  take_stripes(bytes);
  bytes.copy(rest_.data(), kStripe);
}

std::uint64_t Xxh64::value() const {
  // Before the first stripe, the third lane is still the seed.
  std::uint64_t hash = (length_ >= kStripe ? merge(lanes_) : lanes_[2] + kPrime5) + length_;
  std::string_view bytes(rest_.data(), length_ % kStripe);
  while (bytes.size() >= 8) {
    hash = std::rotl(hash ^ mix(0, take<std::uint64_t>(bytes)), 27) * kPrime1 + kPrime4;
  }
  if (bytes.size() >= 4) {
    hash = std::rotl(hash ^ take<std::uint32_t>(bytes) * kPrime1, 23) * kPrime2 + kPrime3;
  }
  while (!bytes.empty()) hash = std::rotl(hash ^ take<std::uint8_t>(bytes) * kPrime5, 11) * kPrime1;
  hash = (hash ^ hash >> 33) * kPrime2;
  hash = (hash ^ hash >> 29) * kPrime3;
  return hash ^ hash >> 32;
}

std::uint64_t xxh64(std::string_view bytes, std::uint64_t seed) {
  Xxh64 hash(seed);
  hash.add(bytes);
  return hash.value();
}

std::string digest_of(std::string_view bytes) {
  std::array<char, 33> text{};
  std::snprintf(text.data(), text.size(), "%016" PRIx64 "%016" PRIx64, xxh64(bytes, 0),
                xxh64(bytes, 1));
  return text.data();
}

}  // namespace opbridge
