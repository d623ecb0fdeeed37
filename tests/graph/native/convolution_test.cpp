#include "graph/offload/native/convolution.h"

#include <limits>

#include "graph/offload/native/separable.h"
#include "graph/offload/native/winograd.h"
#include "tests/graph/native/fixture.h"

namespace opbridge::cpu {
namespace {

enum class Kind : std::uint8_t { kDense, kDepthwise, kMaximum };

class ConvolutionTest : public CpuTest {
 protected:
  Slide random_slide() {
    Slide slide{0, between(1, 10), between(1, 4), between(1, 3), between(1, 2), between(0, 3)};
    const std::int64_t reach =
        (slide.output - 1) * slide.stride + (slide.kernel - 1) * slide.dilation;
    slide.input = std::max<std::int64_t>(1, reach - slide.padding + between(-1, 2));
    return slide;
  }

  static Slide three_taps(std::int64_t input, std::int64_t padding) {
    return {input, input + 2 * padding - 2, 3, 1, 1, padding};
  }

  void prepare(Kind new_kind, const Windows& shape) {
    kind = new_kind;
    w = shape;
    const std::int64_t outputs = w.batch * w.down.output * w.across.output * w.output_channels;
    depth = w.down.kernel * w.across.kernel * (kind == Kind::kDense ? w.input_channels : 1);
    input = random_values(w.batch * w.down.input * w.across.input * w.input_channels);
    weights = random_values(depth * w.output_channels);
    bias = random_values(w.output_channels);
    residual = random_values(outputs);
    output = random_values(outputs);
    w.input = input.data();
    w.output = output.data();
    w.epilogue = {between(0, 1) == 0 ? nullptr : bias.data(),
                  between(0, 1) == 0 ? nullptr : residual.data(), w.output_channels,
                  random_activation()};
  }

  [[nodiscard]] PackedMatrix packed() const {
    return {machine, {weights.data(), w.output_channels}, depth, w.output_channels};
  }

  [[nodiscard]] double window(std::int64_t pixel, std::int64_t channel) const {
    const std::int64_t row = pixel / w.across.output;
    double result = kind == Kind::kMaximum ? -std::numeric_limits<double>::infinity() : 0;
    for (std::int64_t tap = 0; tap < w.down.kernel * w.across.kernel; ++tap) {
      const std::int64_t y = row % w.down.output * w.down.stride - w.down.padding +
                             tap / w.across.kernel * w.down.dilation;
      const std::int64_t x = pixel % w.across.output * w.across.stride - w.across.padding +
                             tap % w.across.kernel * w.across.dilation;
      if (y < 0 || y >= w.down.input || x < 0 || x >= w.across.input) continue;
      const float* from =
          w.input.as() +
          ((row / w.down.output * w.down.input + y) * w.across.input + x) * w.input_channels;
      if (kind == Kind::kMaximum) {
        if (std::isnan(from[channel]) || from[channel] > result) result = from[channel];
      } else if (kind == Kind::kDepthwise) {
        result += double{from[channel]} * weights[tap * w.output_channels + channel];
      } else {
        const float* column = &weights[tap * w.input_channels * w.output_channels + channel];
        for (std::int64_t c = 0; c < w.input_channels; ++c) {
          result += double{from[c]} * column[c * w.output_channels];
        }
      }
    }
    return result;
  }

  [[nodiscard]] ::testing::AssertionResult is_right(double tolerance) const {
    std::vector<double> expected;
    for (std::int64_t i = 0; i < std::ssize(output); ++i) {
      double sum = window(i / w.output_channels, i % w.output_channels);
      if (w.epilogue.bias != nullptr) sum += bias[i % w.output_channels];
      if (w.epilogue.residual) sum += residual[i];
      expected.push_back(activated(sum, w.epilogue.activation));
    }
    return are_close(output, expected, tolerance);
  }

  Kind kind = Kind::kDense;
  Windows w;
  std::int64_t depth = 0;
  std::vector<float> input, weights, bias, residual, output;
};

TEST_P(ConvolutionTest, DirectMatchesTheDefinitionForAnyWindow) {
  for (int i = 0; i < 60; ++i) {
    prepare(Kind::kDense,
            {between(0, 3), random_slide(), random_slide(), between(1, 5), between(1, 70)});
    convolve_directly(machine, w, packed());
    EXPECT_TRUE(is_right(1e-5)) << "case " << i;
  }
}

TEST_P(ConvolutionTest, DirectJoinsItsBlocksAndStretches) {
  for (const Windows& shape : {Windows{3, three_taps(15, 1), three_taps(17, 1), 2, 66},
                               Windows{2, three_taps(3, 1), three_taps(3, 0), 70, 20},
                               Windows{1, three_taps(3, 0), three_taps(3, 1), 190, 17},
                               Windows{2, {5, 5}, {7, 7}, 9, 17}}) {
    prepare(Kind::kDense, shape);
    convolve_directly(machine, w, packed());
    EXPECT_TRUE(is_right(1e-4)) << shape.input_channels << " channels";
  }
}

TEST_P(ConvolutionTest, WinogradMatchesTheDefinition) {
  std::vector<Windows> shapes = {{3, three_taps(21, 1), three_taps(30, 1), 3, 66},
                                 {1, three_taps(5, 1), three_taps(6, 1), 270, 20}};
  while (shapes.size() < 14) {
    shapes.push_back({between(1, 2), three_taps(between(3, 9), between(0, 2)),
                      three_taps(between(3, 9), between(0, 2)), between(1, 20), between(1, 40)});
  }
  for (const Windows& shape : shapes) {
    prepare(Kind::kDense, shape);
    ASSERT_TRUE(convolve_by_winograd(machine, w, packed()));
    EXPECT_TRUE(is_right(5e-6 * std::sqrt(depth))) << shape.input_channels << " channels";
  }
}

TEST_P(ConvolutionTest, NanAndInfinityStayInTheirOwnWindows) {
  for (const float odd : {std::nanf(""), std::numeric_limits<float>::infinity()}) {
    prepare(Kind::kDense, {1, three_taps(16, 1), three_taps(16, 1), 16, 16});
    ASSERT_TRUE(winograd_pays(w));
    w.epilogue.activation = {Activation::Kind::kClamp};
    input[(5 * 16 + 6) * 16] = odd;
    convolve(machine, w, packed());
    EXPECT_TRUE(is_right(1e-5)) << odd;
  }
}

TEST_P(ConvolutionTest, DepthwiseAndPoolingMatchTheDefinition) {
  for (int i = 0; i < 80; ++i) {
    const std::int64_t channels = between(1, 40);
    prepare(i % 2 == 0 ? Kind::kDepthwise : Kind::kMaximum,
            {between(1, 2), random_slide(), random_slide(), channels, channels});
    input[between(0, std::ssize(input) - 1)] = std::nanf("");
    if (kind == Kind::kDepthwise) {
      convolve_depthwise(machine, w, weights.data());
    } else {
      max_pool(machine, w);
    }
    EXPECT_TRUE(is_right(2e-6)) << "case " << i;
  }
}

TEST_P(ConvolutionTest, BandsGiveExactlyWhatTheLayersDo) {
  for (int i = 0; i < 45; ++i) {
    const bool has_before = i % 3 != 0;
    const bool has_after = i % 3 != 1;
    // Every fifth is wide enough for several bands in each image.
    const std::int64_t channels = i % 5 == 0 ? 300 : between(1, 40);
    prepare(Kind::kDepthwise,
            {between(1, 3), random_slide(), i % 5 == 0 ? three_taps(30, 1) : random_slide(),
             channels, channels});
    const auto pixels = static_cast<std::int64_t>(output.size()) / channels;
    const std::int64_t outer = between(1, 20);
    const std::vector<float> mixing = random_values(outer * channels);
    const std::vector<float> narrow = random_values(std::ssize(input) / channels * outer);
    const std::vector<float> addend = random_values(pixels * outer);
    const PackedMatrix widen(machine, {mixing.data(), channels}, outer, channels);
    const PackedMatrix shrink(machine, {mixing.data(), outer}, channels, outer);
    const Epilogue first{bias.data(), nullptr, 0, random_activation()};
    const Epilogue last{mixing.data(), addend.data(), outer, random_activation()};
    if (has_after) w.epilogue.residual = nullptr;

    std::vector<float> expected(pixels * outer);
    const Slide rows{std::ssize(input) / channels, std::ssize(input) / channels};
    if (has_before)
      convolve(machine, {1, rows, {}, outer, channels, narrow.data(), input.data(), first}, widen);
    convolve_depthwise(machine, w, weights.data());
    convolve(machine, {1, {pixels, pixels}, {}, channels, outer, w.output, expected.data(), last},
             shrink);
    if (!has_after) expected = output;

    std::vector<float> actual(expected.size());
    Separable layers{.windows = w, .weights = weights.data()};
    layers.windows.output = actual.data();
    if (has_before) {
      layers.before = {&widen, channels, first};
      layers.windows.input = narrow.data();
    }
    if (has_after) layers.after = {&shrink, outer, last};
    convolve_separable(machine, layers);
    EXPECT_TRUE(actual == expected) << "case " << i;
  }
}

INSTANTIATE_AT_EACH_LEVEL(ConvolutionTest);

}  // namespace
}  // namespace opbridge::cpu
