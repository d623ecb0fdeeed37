#include "kernels/base/digest.h"

#include <gtest/gtest.h>

namespace opbridge {
namespace {

TEST(Digest, MatchesThePublishedXxh64Values) {
  EXPECT_EQ(xxh64(""), 0xef46db3751d8e999U);
  EXPECT_EQ(xxh64("abc"), 0x44bc2cf5ad770999U);
  EXPECT_EQ(xxh64("Nobody inspects the spammish repetition"), 0xfbcea83c8a378bf1U);
}

TEST(Digest, DoesNotDependOnWhereTheBytesAreSplit) {
  std::string bytes;
  for (char next = 0; next < 120; ++next) bytes += next;
  for (std::size_t piece = 1; piece < 70; ++piece) {
    Xxh64 hash(5);
    for (std::size_t at = 0; at < bytes.size(); at += piece) hash.add(bytes.substr(at, piece));
    EXPECT_EQ(hash.value(), xxh64(bytes, 5)) << piece;
  }
}

}  // namespace
}  // namespace opbridge
