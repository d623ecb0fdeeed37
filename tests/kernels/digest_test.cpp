#include "kernels/base/digest.h"

#include <gtest/gtest.h>

namespace opbridge {
namespace {

TEST(Digest, MatchesThePublishedXxh64Values) {
  EXPECT_EQ(xxh64(""), 0xef46db3751d8e999U);
  EXPECT_EQ(xxh64("abc"), 0x44bc2cf5ad770999U);
  EXPECT_EQ(xxh64("Nobody inspects the spammish repetition"), 0xfbcea83c8a378bf1U);
}

}  // namespace
}  // namespace opbridge
