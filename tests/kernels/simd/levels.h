// A fixture that repeats a test for each CPU level that this processor runs.
#pragma once

#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <cstdint>
#include <string>

#include "kernels/base/cpu.h"
#include "tests/kernels/simd/probe.h"

namespace opbridge::probe {

class AtEachLevel : public testing::TestWithParam<const Level*> {
 protected:
  void SetUp() override {
    if (level().number > cpu_level()) GTEST_SKIP() << "this processor lacks the level";
  }
  static const Level& level() { return *GetParam(); }
};

/// Tells the zeros apart, and takes any NaN for any other.
template <class T>
bool identical(T a, T b) {
  return std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b);
}

#define INSTANTIATE_AT_EACH_LEVEL(Suite)                          \
  INSTANTIATE_TEST_SUITE_P(                                       \
      Simd, Suite, testing::Values(&kLevel1, &kLevel3, &kLevel4), \
      [](const auto& test) { return "Level" + std::to_string(test.param->number); })

}  // namespace opbridge::probe
