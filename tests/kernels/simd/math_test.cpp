#include <algorithm>
#include <array>
#include <limits>
#include <random>
#include <vector>

#include "tests/kernels/simd/levels.h"

namespace opbridge::probe {
namespace {

/// Carries at least 11 bits more than T.
template <class T>
using Exact = std::conditional_t<std::is_same_v<T, float>, double, long double>;

template <class T>
struct Claim {
  const char* name;
  Function function;
  Exact<T> (*exact)(Exact<T>);
  double ulps;
};

template <class T>
std::vector<Claim<T>> claims() {
  using X = Exact<T>;
  return {
      {"abs", kAbs, [](X x) { return std::abs(x); }, 0},
      {"floor", kFloor, [](X x) { return std::floor(x); }, 0},
      {"ceil", kCeil, [](X x) { return std::ceil(x); }, 0},
      {"trunc", kTrunc, [](X x) { return std::trunc(x); }, 0},
      {"round", kRound, [](X x) { return std::nearbyint(x); }, 0},
      {"sqrt", kSqrt, [](X x) { return std::sqrt(x); }, 0.5},
      {"exp", kExp, [](X x) { return std::exp(x); }, 1.5},
      {"expm1", kExpm1, [](X x) { return std::expm1(x); }, 2.5},
      {"log", kLog, [](X x) { return std::log(x); }, 1.5},
      {"log2", kLog2, [](X x) { return std::log2(x); }, 1.5},
      // For double it is the C library's, which claims 2.
      {"log10", kLog10, [](X x) { return std::log10(x); }, std::is_same_v<T, float> ? 1.5 : 2},
      {"log1p", kLog1p, [](X x) { return std::log1p(x); }, 1.5},
      {"tanh", kTanh, [](X x) { return std::tanh(x); }, 3},
      {"sigmoid", kSigmoid, [](X x) { return 1 / (1 + std::exp(-x)); }, 3},
      {"erf", kErf, [](X x) { return std::erf(x); }, 1.5},
      {"sin", kSin, [](X x) { return std::sin(x); }, 1},
      {"cos", kCos, [](X x) { return std::cos(x); }, 1},
  };
}

/// Infinite where a NaN, an infinity or a zero's sign is wrong.
template <class T>
double error_in_ulps(T actual, Exact<T> exact) {
  using Limits = std::numeric_limits<T>;
  const auto rounded = static_cast<T>(exact);
  if (!std::isfinite(rounded) || !std::isfinite(actual) || exact == 0) {
    return identical(actual, rounded) ? 0 : HUGE_VAL;
  }
  if (std::signbit(actual) != std::signbit(exact)) return HUGE_VAL;
  const int exponent = std::max(std::ilogb(exact), Limits::min_exponent - 1);
  return static_cast<double>(std::ldexp(std::abs(actual - exact), Limits::digits - 1 - exponent));
}

template <class T>
void expect_bound(const Arithmetic<T>& simd, const Claim<T>& claim, const std::vector<T>& inputs) {
  std::vector<T> outputs(inputs.size());
  simd.map(claim.function, inputs.data(), outputs.data(), std::ssize(inputs));
  double worst = 0;
  std::size_t at = 0;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const double error = error_in_ulps(outputs[i], claim.exact(inputs[i]));
    if (error > worst) at = i;
    worst = std::max(worst, error);
  }
  EXPECT_LE(worst, claim.ulps) << claim.name << "(" << std::hexfloat << inputs[at] << ") gave "
                               << outputs[at] << " in " << simd.lanes << " lanes";
}

/// The neighbours of every point where a function changes its method or its kind of result, then
/// random bit patterns, then random values of ordinary size.
template <class T>
std::vector<T> samples(std::size_t count) {
  using Limits = std::numeric_limits<T>;
  using Bits = std::conditional_t<std::is_same_v<T, float>, std::uint32_t, std::uint64_t>;
  std::vector<T> values = {Limits::quiet_NaN(), -Limits::quiet_NaN()};
  for (const T edge : std::initializer_list<T>{0,
                                               Limits::min(),
                                               Limits::max(),
                                               Limits::infinity(),
                                               std::log(Limits::max()),
                                               std::log(Limits::min()),
                                               std::log(Limits::denorm_min()),
                                               1 / Limits::epsilon(),
                                               0.5F / Limits::epsilon(),
                                               0x1p-25,
                                               0.5,
                                               1,
                                               1.5,
                                               2.5,
                                               4,
                                               10,
                                               20,
                                               89,
                                               104,
                                               710,
                                               746}) {
    for (const T x : {edge, std::nextafter(edge, T{0}), std::nextafter(edge, Limits::infinity())}) {
      values.insert(values.end(), {x, -x});
    }
  }
  std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed)
  std::uniform_real_distribution<T> unit(-1, 1);
  while (values.size() < count) {
    values.push_back(std::bit_cast<T>(static_cast<Bits>(random())));
    for (const T range : {T{2}, T{12}, -std::log(Limits::denorm_min())}) {
      values.push_back(unit(random) * range);
    }
  }
  values.resize(count);
  return values;
}

template <class T>
void expect_bounds(const Arithmetic<T> (&widths)[kWidths], std::size_t count) {
  const std::vector<T> inputs = samples<T>(count);
  for (const Arithmetic<T>& simd : widths) {
    for (const Claim<T>& claim : claims<T>()) expect_bound(simd, claim, inputs);
  }
}

/// Each sample meets 128 others, and so each special value meets each.
void expect_bounds_of_pairs(const Arithmetic<float>& simd) {
  const std::vector<float> all = samples<float>(512);
  std::vector<float> x;
  std::vector<float> y;
  for (std::size_t at = 0; at < all.size(); ++at) {
    x.insert(x.end(), 128, all[at]);
    for (std::size_t other = 0; other < 128; ++other) y.push_back(all[at / 256 * 128 + other]);
  }
  std::vector<float> z(x.size());
  for (const Operation operation : {kAtan2, kPow, kFmod}) {
    simd.map_pairs(operation, x.data(), y.data(), z.data(), std::ssize(x));
    for (std::size_t at = 0; at < z.size(); ++at) {
      const double a = x[at];
      const double b = y[at];
      const std::array exact{std::atan2(a, b), std::pow(a, b), std::fmod(a, b)};
      ASSERT_LE(error_in_ulps(z[at], exact.at(operation)), operation == kFmod ? 0 : 1)
          << "operation " << +operation << " of " << a << " and " << b << " gave " << z[at];
    }
  }
}

template <class T>
void expect_nan_to_spread(const Arithmetic<T>& simd) {
  for (int lane = 0; lane < simd.lanes; ++lane) {
    const std::vector<T> ones(simd.lanes, 1);
    std::vector<T> holed(simd.lanes, 2);
    holed[lane] = std::numeric_limits<T>::quiet_NaN();
    std::vector<T> high(simd.lanes);
    std::vector<T> low(simd.lanes);
    std::vector<T> fused(simd.lanes);
    for (const bool swapped : {false, true}) {
      simd.combine((swapped ? ones : holed).data(), (swapped ? holed : ones).data(), ones.data(),
                   high.data(), low.data(), fused.data());
      for (int i = 0; i < simd.lanes; ++i) {
        EXPECT_TRUE(identical(high[i], holed[i]) && identical(low[i], holed[i] / 2) &&
                    identical(fused[i], holed[i] + 1))
            << "lane " << i << " of " << simd.lanes;
      }
    }
    simd.reduce(holed.data(), fused.data(), high.data(), low.data());
    EXPECT_TRUE(std::isnan(fused[0]) && std::isnan(high[0]) && std::isnan(low[0]));
  }
}

template <class T>
void expect_every_lane_reduced(const Arithmetic<T>& simd) {
  for (int lane = 0; lane < simd.lanes; ++lane) {
    std::vector<T> x(simd.lanes, -2);
    x[lane] = -1;
    x[(lane + 1) % simd.lanes] = -7;
    T sum = 0;
    T max = 0;
    T min = 0;
    simd.reduce(x.data(), &sum, &max, &min);
    EXPECT_EQ(sum, -2 * simd.lanes - 4);
    EXPECT_EQ(max, -1);
    EXPECT_EQ(min, -7);
  }
}

using Math = AtEachLevel;
INSTANTIATE_AT_EACH_LEVEL(Math);

TEST_P(Math, FloatFunctionsKeepTheirBounds) { expect_bounds(level().floats, 1 << 15); }

TEST_P(Math, DoubleFunctionsKeepTheirBounds) { expect_bounds(level().doubles, 1 << 13); }

TEST_P(Math, FunctionsOfTwoFloatsKeepTheirBounds) {
  for (const auto& simd : level().floats) expect_bounds_of_pairs(simd);
}

// Takes about a quarter of an hour for each level. Run it after changing a formula.
TEST_P(Math, DISABLED_EveryFloatKeepsTheBounds) {
  std::vector<float> inputs(1 << 20);
  for (std::uint64_t bits = 0; bits >> 32 == 0 && !HasFailure();) {
    for (float& input : inputs) input = std::bit_cast<float>(static_cast<std::uint32_t>(bits++));
    for (const auto& claim : claims<float>()) expect_bound(level().floats[1], claim, inputs);
  }
}

TEST_P(Math, NanSpreadsFromAnyLaneAndEitherSide) {
  for (const auto& simd : level().floats) expect_nan_to_spread(simd);
  for (const auto& simd : level().doubles) expect_nan_to_spread(simd);
}

TEST_P(Math, ReductionsSeeEveryLane) {
  for (const auto& simd : level().floats) expect_every_lane_reduced(simd);
  for (const auto& simd : level().doubles) expect_every_lane_reduced(simd);
}

TEST_P(Math, FmaRoundsOnceFromLevel3) {
  if (level().number < 3) return;
  for (const auto& simd : level().floats) {
    const std::vector<float> x(simd.lanes, 1 + 0x1p-12F);
    const float addend = -(1 + 0x1p-11F);
    std::vector<float> unused(simd.lanes);
    std::vector<float> fused(simd.lanes);
    simd.combine(x.data(), x.data(), &addend, unused.data(), unused.data(), fused.data());
    EXPECT_EQ(fused, std::vector<float>(simd.lanes, 0x1p-24F));
  }
}

TEST_P(Math, TypesMixAtOneLaneCount) {
  const unsigned char flags[] = {1, 0, 200};
  const long wholes[] = {-(1L << 40), 5, -1};
  const float x[] = {1, 0.5, 1};
  const double y[] = {1, 0x1p-40, 1};
  std::vector<double> out(4, -1);
  level().mix(flags, wholes, x, y, out.data(), 3);
  EXPECT_EQ(out, (std::vector<double>{0x1p40, 0.5 + 0x1p-40, 3, -1}));
}

}  // namespace
}  // namespace opbridge::probe
