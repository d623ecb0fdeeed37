#include "graph/passes/pack_arena.h"

#include <gtest/gtest.h>

#include <random>

namespace opbridge {
namespace {

/// Mostly short lives, as in a network, and a few long ones.
std::vector<Lifetime> random_buffers(unsigned seed, std::size_t count) {
  std::mt19937 random(seed);
  std::vector<Lifetime> buffers;
  for (std::size_t step = 0; step < count; ++step) {
    const std::size_t life = random() % 8 == 0 ? random() % count : random() % 4;
    buffers.push_back({(std::size_t{64} << random() % 8) * (random() % 4), step, step + life});
  }
  return buffers;
}

TEST(PackArena, ReusesWhatHasDied) {
  const std::vector<Lifetime> chain{{128, 0, 1}, {64, 1, 2}, {128, 2, 3}};

  const Packing packing = pack_arena(chain);

  EXPECT_EQ(packing.offsets[0], packing.offsets[2]);
  EXPECT_EQ(packing.bytes, 192U);
  EXPECT_EQ(packing.peak_bytes, 192U);
}

TEST(PackArena, LiveBuffersNeverOverlapAndLittleIsWasted) {
  for (unsigned seed = 0; seed < 60; ++seed) {
    const std::vector<Lifetime> buffers = random_buffers(seed, 5 + seed * 3);
    const Packing packing = pack_arena(buffers);
    for (std::size_t a = 0; a < buffers.size(); ++a) {
      const std::size_t end = packing.offsets[a] + buffers[a].bytes;
      ASSERT_LE(end, packing.bytes);
      for (std::size_t b = a + 1; b < buffers.size() && buffers[b].first <= buffers[a].last; ++b) {
        const std::size_t shared_start = std::max(packing.offsets[a], packing.offsets[b]);
        ASSERT_GE(shared_start, std::min(end, packing.offsets[b] + buffers[b].bytes)) << seed;
      }
    }
    EXPECT_LE(packing.bytes * 100, packing.peak_bytes * 115) << "seed " << seed;
  }
}

}  // namespace
}  // namespace opbridge
