#include "kernels/base/layout.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <set>
#include <vector>

namespace opbridge {
namespace {

struct View {
  std::int64_t offset = 0;
  std::int64_t element_bytes = 1;
  std::vector<std::int64_t> sizes;
  std::vector<std::int64_t> strides;

  [[nodiscard]] Layout layout() const {
    return {reinterpret_cast<const void*>(4096 + offset), element_bytes, sizes, strides};
  }

  [[nodiscard]] std::multiset<std::int64_t> bytes() const {
    std::multiset<std::int64_t> all;
    for (std::int64_t byte = 0; byte < element_bytes; ++byte) all.insert(offset + byte);
    for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
      for (const std::int64_t start : std::multiset(all)) {
        for (std::int64_t step = 1; step < sizes[axis]; ++step) {
          all.insert(start + step * strides[axis] * element_bytes);
        }
      }
    }
    return all;
  }
};

TEST(Layout, NeverMissesAnOverlap) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the test is repeatable.
  const auto below = [&](unsigned limit) { return static_cast<std::int64_t>(random() % limit); };
  const auto draw = [&] {
    return View{below(24), 1 + below(2), {1 + below(3), 1 + below(3)}, {below(13), below(5)}};
  };
  int disjoint = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    const View a = draw();
    const View b = draw();
    const auto ours = a.bytes();
    const auto theirs = b.bytes();
    const bool shared =
        std::any_of(ours.begin(), ours.end(), [&](auto x) { return theirs.contains(x); });
    ASSERT_TRUE(!shared || may_overlap(a.layout(), b.layout())) << trial;
    const bool repeats = std::adjacent_find(ours.begin(), ours.end()) != ours.end();
    ASSERT_TRUE(!repeats || may_overlap_itself(a.layout())) << trial;
    disjoint += may_overlap(a.layout(), b.layout()) ? 0 : 1;
  }
  EXPECT_GT(disjoint, 500);
}

TEST(Layout, SeesThatSlicesOfOneTensorAreDisjoint) {
  const View keys{0, 4, {5, 8}, {16, 1}};
  const View values{32, 4, {5, 8}, {16, 1}};
  EXPECT_FALSE(may_overlap(keys.layout(), values.layout()));
  EXPECT_FALSE(may_overlap_itself(keys.layout()));
}

TEST(Layout, FlattensOnlyEvenlySpacedAxes) {
  using Axes = std::vector<std::int64_t>;
  EXPECT_EQ(flat_stride(Axes{4, 1, 3}, Axes{60, 7, 20}), 20);
  EXPECT_EQ(flat_stride(Axes{4, 3}, Axes{0, 0}), 0);
  EXPECT_EQ(flat_stride(Axes{4, 3}, Axes{0, 1}), std::nullopt);
}

}  // namespace
}  // namespace opbridge
