#include <limits>

#include "graph/offload/native/convolution.h"
#include "graph/offload/native/matmul.h"
#include "kernels/base/error.h"
#include "tests/graph/native/fixture.h"

namespace opbridge::cpu {
namespace {

class NarrowTest : public CpuTest {
 protected:
  struct Extents {
    std::int64_t batch, m, n, k;
  };

  /// By rows, by columns, or with gaps. Its data is still to be set.
  Matrix layout(std::int64_t rows, std::int64_t columns, std::int64_t order) {
    Matrix matrix{nullptr, columns + between(0, 1), 1};
    if (order == 1) matrix = {nullptr, 1, rows + between(0, 1)};
    if (order == 2) matrix = {nullptr, 2 * columns, 2};
    matrix.batch_stride = (rows - 1) * matrix.row_stride + (columns - 1) * matrix.column_stride + 1;
    return matrix;
  }

  std::vector<float> integers(std::int64_t count, std::int64_t low, std::int64_t high) {
    std::vector<float> values(count);
    for (float& value : values) value = static_cast<float>(between(low, high));
    return values;
  }

  static std::vector<double> product_of(const Matmul& p, const Matrix& b) {
    const auto factor = [&](ConstPointer at) {
      return p.precision == Precision::kBFloat16 ? rounded(value_at(at, 0)) : value_at(at, 0);
    };
    std::vector<double> c;
    for (std::int64_t row = 0; row < p.batch * p.m; ++row) {
      for (std::int64_t j = 0; j < p.n; ++j) {
        double sum = 0;
        for (std::int64_t k = 0; k < p.k; ++k)
          sum += double{factor(p.a.at(row / p.m, row % p.m, k))} * factor(b.at(row / p.m, k, j));
        const Epilogue& e = p.epilogue;
        if (e.scale != nullptr) sum *= e.scale[j];
        if (e.bias != nullptr) sum += e.bias[j];
        if (e.residual) sum += value_at(e.residual, row * p.n + j);
        c.push_back(activated(sum, e.activation));
      }
    }
    return c;
  }

  /// For int8, each row of `a` has integers that span 255, and so loses nothing in bytes.
  void check(Precision precision, Extents size, std::int64_t a_order, std::int64_t b_order) {
    const auto [batch, m, n, k] = size;
    SCOPED_TRACE(concat(batch, " x ", m, " x ", n, " x ", k, ", orders ", a_order, b_order));
    const bool is_bytes = precision == Precision::kInt8;
    Matmul p{batch, m, n, k, layout(m, k, a_order), nullptr, n, m * n, {}, precision};
    Matrix b = layout(k, n, b_order);
    std::vector<float> left =
        is_bytes ? integers(p.a.batch_stride, -55, 200) : random_values(batch * p.a.batch_stride);
    for (std::int64_t row = 0; is_bytes && row < m; ++row) {
      left[row * p.a.row_stride] = -55;
      left[row * p.a.row_stride + p.a.column_stride] = 200;
    }
    Stored a(left, random_type());
    Stored right = is_bytes ? Stored(integers(b.batch_stride, -127, 127), precision)
                            : Stored(random_values(batch * b.batch_stride), random_type());
    Stored residual(random_values(batch * m * n), random_type());
    std::vector<float> scale = random_values(n);
    for (float& factor : scale) factor *= is_bytes ? 1e-4F : 1;
    const std::vector<float> bias = random_values(n);
    p.a.data = *a;
    b.data = *right;
    p.epilogue = {between(0, 1) == 0 ? nullptr : bias.data(),
                  between(0, 1) == 0 ? Pointer() : *residual, n, random_activation(),
                  is_bytes || between(0, 1) == 0 ? scale.data() : nullptr};
    const std::vector<double> expected = product_of(p, b);
    for (const Machine& on : {machine, plain_machine}) {
      Stored c(random_values(batch * m * n), random_type());
      p.c = *c;
      if (is_bytes || (batch == 1 && between(0, 1) == 0)) {
        matmul(on, p, PackedMatrix(on, b, k, n, precision));
      } else {
        matmul(on, p, b);
      }
      const double tolerance = 1e-5 + 1e-6 * static_cast<double>(k);
      EXPECT_TRUE(are_close(c.floats(), expected, tolerance, p.c.is_float() ? 0 : 0x1p-8));
    }
  }

  std::vector<float> times_bytes(const Machine& on, const std::vector<float>& a, Stored b,
                                 std::int64_t k) {
    const std::int64_t m = std::ssize(a) / k;
    std::vector<float> c(m);
    matmul(on, {1, m, 1, k, {a.data(), k}, c.data(), 1, 0, {}, Precision::kInt8},
           PackedMatrix(on, {*b, 1}, k, 1, Precision::kInt8));
    return c;
  }
};

TEST_P(NarrowTest, ProductsMatchTheDefinitionAtRandomSizesStridesAndDtypes) {
  for (int i = 0; i < 80; ++i) {
    const Precision precision = i % 2 == 0 ? Precision::kInt8 : Precision::kBFloat16;
    const std::int64_t n = i % 3 == 0 ? 16 * between(1, 5) : between(1, 70);
    const Extents size{i % 4 == 1 ? 2 : 1, between(1, 15), n, between(i % 2 == 0 ? 2 : 1, 70)};
    const std::int64_t a_order = between(0, 2);
    check(precision, size, a_order, between(0, 2));
  }
}

TEST_P(NarrowTest, ProductsJoinBlocksAlongEachAxisAndRoundOnce) {
  for (const Precision precision : {Precision::kBFloat16, Precision::kInt8}) {
    for (const std::int64_t order : {0, 1}) {
      check(precision, {1, 7, 17, 2101}, order, 1 - order);
      check(precision, {1, 1, 66, 2100}, order, order);
      check(precision, {1, 530, 66, 3}, order, order);
    }
  }
}

TEST_P(NarrowTest, SumsOfBytesNeverSaturate) {
  constexpr std::int64_t kDepth = 70'000;
  for (const Machine& on : {machine, plain_machine}) {
    const std::vector<float> c =
        times_bytes(on, std::vector<float>(3 * kDepth, 255),
                    {std::vector<float>(kDepth, 127), Precision::kInt8}, kDepth);
    EXPECT_TRUE(are_close(c, std::vector<double>(3, 255.0 * 127 * kDepth), 0, 1e-5));
  }
}

TEST_P(NarrowTest, RowsThatBytesCannotHoldAreMultipliedAsFloats) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  const std::vector<float> a = {1, std::nanf(""), kInfinity, 1,     1, -kInfinity, 0,
                                0, 1e-30F,        0,         1e30F, 0, 255,        2};
  for (const Machine& on : {machine, plain_machine}) {
    EXPECT_TRUE(are_close(times_bytes(on, a, {{2, -3}, Precision::kInt8}, 2),
                          {std::nan(""), kInfinity, kInfinity, 0, 2e-30, 2e30, 504}, 0, 1e-6));
  }
}

TEST_P(NarrowTest, ConvolutionsAreThoseOfTheRoundedOperands) {
  for (int i = 0; i < 30; ++i) {
    SCOPED_TRACE(i);
    const bool has_planes = i % 3 == 0;
    const std::int64_t channels = has_planes ? between(3, 4) : i == 1 ? 1100 : between(1, 20);
    Windows w{
        .batch = between(1, 2), .input_channels = channels, .output_channels = between(1, 70)};
    for (Slide* slide : {&w.down, &w.across}) {
      *slide = {between(5, i == 1 ? 5 : 19),
                0,
                between(1, 3),
                between(1, 2),
                between(1, 2),
                between(0, 1)};
      slide->output = (slide->input + 2 * slide->padding - reach(*slide, 1)) / slide->stride + 1;
    }
    const std::int64_t plane = w.down.input * w.across.input;
    const std::int64_t taps = w.down.kernel * w.across.kernel;
    const std::int64_t padded = round_up(channels, 2);
    const std::vector<float> given = random_values(w.batch * plane * channels);
    std::vector<float> pixels(given.size());
    for (std::int64_t at = 0; at < std::ssize(given); ++at) {
      const std::int64_t in_planes =
          (at / channels / plane * channels + at % channels) * plane + at / channels % plane;
      pixels[at] = rounded(given[has_planes ? in_planes : at]);
    }
    std::vector<float> weights;
    std::vector<float> spread(taps * padded * w.output_channels);
    for (std::int64_t at = 0; at < std::ssize(spread); ++at) {
      if (at / w.output_channels % padded < channels)
        weights.push_back(spread[at] = rounded(random_values(1)[0]));
    }
    std::vector<float> expected(w.batch * w.down.output * w.across.output * w.output_channels);
    w.input = pixels.data();
    w.output = expected.data();
    convolve_directly(
        machine, w,
        {machine, {weights.data(), w.output_channels}, taps * channels, w.output_channels});
    for (const Machine& on : {machine, plain_machine}) {
      Stored input(given, random_type());
      Stored output(expected, random_type());
      std::fill_n((*output).as<char>(), expected.size() * 2, 0);
      w.input = *input;
      w.output = *output;
      w.has_planes = has_planes;
      convolve(on, w,
               {on,
                {spread.data(), w.output_channels},
                taps * padded,
                w.output_channels,
                Precision::kBFloat16});
      EXPECT_TRUE(are_close(output.floats(), {expected.begin(), expected.end()}, 2e-4,
                            w.output.is_float() ? 0 : 0x1p-8));
    }
  }
}

INSTANTIATE_AT_EACH_LEVEL(NarrowTest);

}  // namespace
}  // namespace opbridge::cpu
