#include "graph/ir/size.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "kernels/base/error.h"

namespace opbridge {
namespace {

using Op = Size::Op;

const Size kRows = Size::extent(0, 0);
const Size kColumns = Size::extent(0, 1);

TEST(Size, EqualPolynomialsCompareEqual) {
  EXPECT_EQ(kRows * (kColumns + 1), kColumns * kRows + kRows);
  EXPECT_EQ((kRows + 3 + kRows * -1).constant(), 3);
  EXPECT_EQ((kRows * 0).constant(), 0);
  EXPECT_NE(kRows * kRows, kRows * 2);
}

TEST(Size, DivisionRoundsDown) {
  EXPECT_EQ(Size::apply(Op::kFloorDivide, kRows * -1, 2).evaluate({{7, 0}}), -4);
}

TEST(Size, RefusesOverflowAndDivisionByZero) {
  EXPECT_THROW(static_cast<void>((kRows * kRows).evaluate({{std::int64_t{1} << 32, 0}})), Error);
  EXPECT_THROW(static_cast<void>(Size::apply(Op::kFloorDivide, 1, kRows).evaluate({{0, 0}})),
               Error);
}

TEST(Size, KnowsQuotientsAndSigns) {
  EXPECT_EQ((kRows * kColumns * 2 + 1).quotient_by(kColumns), kRows * 2);
  EXPECT_FALSE((kRows - 1).is_nonnegative());
  EXPECT_TRUE((kRows - 1).is_nonnegative({&kRows, 1}));
}

struct PlainArithmetic {
  const Extents& extents;

  [[nodiscard]] std::int64_t extent(std::int64_t input, std::int64_t axis) const {
    return extents[input][axis];
  }
  static std::int64_t apply(Op op, std::int64_t left, std::int64_t right) {
    return *Size::apply(op, left, right).constant();
  }
};

TEST(Size, RandomExpressionsKeepTheirValues) {
  const Extents extents{{5, 3}};
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (int trial = 0; trial < 300; ++trial) {
    std::vector<std::pair<Size, std::int64_t>> known{{kRows, 5}, {kColumns, 3}, {-2, -2}};
    for (int step = 0; step < 4; ++step) {
      const auto [left, left_value] = known[random() % known.size()];
      const auto [right, right_value] = known[random() % known.size()];
      const auto op = static_cast<Op>(static_cast<int>(Op::kAdd) + random() % 6);
      if (op == Op::kFloorDivide && right_value == 0) continue;
      const auto& [size, value] = known.emplace_back(
          Size::apply(op, left, right), PlainArithmetic::apply(op, left_value, right_value));
      ASSERT_EQ(size.evaluate(extents), value) << size;
      ASSERT_TRUE(value >= 0 || !size.is_nonnegative()) << size;
      ASSERT_EQ(size.fold<std::int64_t>(PlainArithmetic{extents}), value) << size;
    }
  }
}

}  // namespace
}  // namespace opbridge
