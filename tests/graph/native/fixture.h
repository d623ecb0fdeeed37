// Random operands, reference activations, and a fixture that repeats a test at each CPU level.
#pragma once

#include <gtest/gtest.h>
#include <opbridge/half.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <random>
#include <vector>

#include "graph/offload/native/machine.h"
#include "tests/support/fake_host.h"

namespace opbridge::cpu {

inline float rounded(float x) { return BFloat16(x); }

inline float value_at(ConstPointer values, std::int64_t at) {
  if (values.type == Precision::kInt8) return values.as<std::int8_t>()[at];
  return values.is_float() ? values.as()[at] : static_cast<float>(values.as<BFloat16>()[at]);
}

/// Exactly these values, in a precision's own memory, so that a sanitizer sees any read past them.
class Stored {
 public:
  Stored(const std::vector<float>& values, Precision type) : type_(type) {
    if (type == Precision::kFloat32) floats_ = values;
    if (type == Precision::kBFloat16) halves_.assign(values.begin(), values.end());
    for (std::size_t i = 0; type == Precision::kInt8 && i < values.size(); ++i)
      bytes_.push_back(static_cast<std::int8_t>(values[i]));
  }

  Pointer operator*() {
    if (type_ == Precision::kInt8) return {bytes_.data(), type_};
    return type_ == Precision::kFloat32 ? Pointer(floats_.data()) : Pointer(halves_.data(), type_);
  }

  [[nodiscard]] std::vector<float> floats() const {
    return type_ == Precision::kFloat32 ? floats_
                                        : std::vector<float>(halves_.begin(), halves_.end());
  }

 private:
  Precision type_;
  std::vector<float> floats_;
  std::vector<BFloat16> halves_;
  std::vector<std::int8_t> bytes_;
};

class CpuTest : public ::testing::TestWithParam<int> {
 protected:
  void SetUp() override {
    if (GetParam() > cpu_level()) GTEST_SKIP() << "this processor lacks the level";
    host.threads = 3;
  }

  std::vector<float> random_values(std::int64_t count) {
    std::vector<float> values(count);
    for (float& value : values) value = static_cast<float>(random()) * 0x1p-30F - 1;
    return values;
  }

  std::int64_t between(std::int64_t low, std::int64_t high) {
    return low + static_cast<std::int64_t>(random() % (high - low + 1));
  }

  Precision random_type() {
    return between(0, 1) == 0 ? Precision::kFloat32 : Precision::kBFloat16;
  }

  Activation random_activation() {
    const auto last = static_cast<std::int64_t>(Activation::Kind::kGeluTanh);
    return {static_cast<Activation::Kind>(between(0, last)), -0.5F, 2};
  }

  testing::FakeHost host;
  Machine machine{host, GetParam(), cpu_extensions(GetParam())};
  /// As a processor of that level with no instructions for narrow numbers.
  Machine plain_machine{host, GetParam(), {}};
  std::minstd_rand random{1};  // NOLINT(bugprone-random-generator-seed): the cases must repeat.
};

#define INSTANTIATE_AT_EACH_LEVEL(Suite)                           \
  INSTANTIATE_TEST_SUITE_P(Cpu, Suite, ::testing::Values(1, 3, 4), \
                           ::testing::PrintToStringParamName())

inline double activated(double x, const Activation& activation) {
  using Kind = Activation::Kind;
  switch (activation.kind) {
    case Kind::kNone:
      return x;
    case Kind::kClamp:
      return std::clamp<double>(x, activation.low, activation.high);
    case Kind::kSigmoid:
      return 1 / (1 + std::exp(-x));
    case Kind::kTanh:
      return std::tanh(x);
    case Kind::kSilu:
      return x / (1 + std::exp(-x));
    case Kind::kHardswish:
      return x * std::clamp(x + 3, 0.0, 6.0) / 6;
    case Kind::kHardsigmoid:
      return std::clamp(x + 3, 0.0, 6.0) / 6;
    case Kind::kGelu:
      return x / 2 * (1 + std::erf(x / std::numbers::sqrt2));
    case Kind::kGeluTanh:
      return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
  }
  return x;
}

/// NaN and infinities must agree exactly. `share` is of each expected value.
inline ::testing::AssertionResult are_close(const std::vector<float>& actual,
                                            const std::vector<double>& expected, double tolerance,
                                            double share = 0) {
  for (std::size_t i = 0; i < expected.size(); ++i) {
    const bool agree =
        std::isnan(expected[i])
            ? std::isnan(actual[i])
            : actual[i] == expected[i] ||
                  (std::isfinite(expected[i]) &&
                   std::abs(actual[i] - expected[i]) <= tolerance + share * std::abs(expected[i]));
    if (!agree) {
      return ::testing::AssertionFailure()
             << "element " << i << " is " << actual[i] << ", not " << expected[i];
    }
  }
  return ::testing::AssertionSuccess();
}

}  // namespace opbridge::cpu
