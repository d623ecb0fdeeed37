#include "graph/offload/native/matmul.h"

#include <limits>

#include "kernels/base/error.h"
#include "tests/graph/native/fixture.h"

namespace opbridge::cpu {
namespace {

enum class Order : std::uint8_t { kRows, kColumns, kGapped, kBroadcast };

class MatmulTest : public CpuTest {
 protected:
  /// Holds exactly the elements that the matrix spans, so a sanitizer sees any read past them.
  Matrix operand(std::vector<float>& memory, std::int64_t batch, std::int64_t rows,
                 std::int64_t columns, Order order) {
    Matrix matrix{nullptr, columns + between(0, 1), 1};
    if (order == Order::kColumns) matrix = {nullptr, 1, rows + between(0, 1)};
    if (order == Order::kGapped) matrix = {nullptr, 2 * columns, 2};
    if (order == Order::kBroadcast) matrix = {nullptr, between(0, 1), 0};
    if (rows * columns > 0) {
      matrix.batch_stride =
          (rows - 1) * matrix.row_stride + (columns - 1) * matrix.column_stride + 1;
    }
    memory = random_values(batch * matrix.batch_stride);
    matrix.data = memory.data();
    return matrix;
  }

  /// Leaves the gaps between rows as they were.
  static std::vector<double> reference(const Matmul& p, const Matrix& b,
                                       const std::vector<float>& before) {
    std::vector<double> c(before.begin(), before.end());
    for (std::int64_t row = 0; row < p.batch * p.m; ++row) {
      const float* left = p.a.data.as() + row / p.m * p.a.batch_stride + row % p.m * p.a.row_stride;
      for (std::int64_t j = 0; j < p.n; ++j) {
        const float* right = b.data.as() + row / p.m * b.batch_stride + j * b.column_stride;
        const Epilogue& e = p.epilogue;
        double sum = e.bias != nullptr ? e.bias[j] : 0;
        if (e.residual) sum += e.residual.as()[row * e.residual_stride + j];
        for (std::int64_t k = 0; k < p.k; ++k) {
          sum += double{left[k * p.a.column_stride]} * right[k * b.row_stride];
        }
        c[row * p.c_row_stride + j] = activated(sum, e.activation);
      }
    }
    return c;
  }

  void check(std::int64_t batch, std::int64_t m, std::int64_t n, std::int64_t k, Order a_order,
             Order b_order) {
    SCOPED_TRACE(concat(batch, " x ", m, " x ", n, " x ", k, ", orders ", static_cast<int>(a_order),
                        " and ", static_cast<int>(b_order)));
    std::vector<float> a_memory;
    std::vector<float> b_memory;
    const std::vector<float> bias = random_values(n);
    const std::vector<float> residual = random_values(batch * m * n);
    const std::int64_t stride = n + between(0, 2);
    const std::vector<float> before = random_values(batch * m * stride);
    std::vector<float> c = before;
    const Matmul p{
        .batch = batch,
        .m = m,
        .n = n,
        .k = k,
        .a = operand(a_memory, batch, m, k, a_order),
        .c = c.data(),
        .c_row_stride = stride,
        .c_batch_stride = m * stride,
        .epilogue = {between(0, 1) == 0 ? nullptr : bias.data(),
                     between(0, 1) == 0 ? nullptr : residual.data(), n, random_activation()}};
    const Matrix b = operand(b_memory, batch, k, n, b_order);
    const std::vector<double> expected = reference(p, b, before);
    const double tolerance = 2e-6 + 3e-7 * static_cast<double>(k);

    matmul(machine, p, b);
    EXPECT_TRUE(are_close(c, expected, tolerance));
    if (batch != 1) return;
    std::ranges::copy(before, c.begin());
    matmul(machine, p, PackedMatrix(machine, b, k, n));
    EXPECT_TRUE(are_close(c, expected, tolerance)) << "packed";
  }
};

TEST_P(MatmulTest, MatchesTheDefinitionAtRandomSizesAndStrides) {
  for (int i = 0; i < 150; ++i) {
    const std::int64_t batch = i % 4 == 0 ? between(0, 3) : 1;
    const std::int64_t m = between(0, 27);
    const std::int64_t n = i % 3 == 0 ? 16 * between(1, 5) : between(0, 70);
    const std::int64_t k = between(0, 40);
    const auto a_order = static_cast<Order>(between(0, 3));
    check(batch, m, n, k, a_order, static_cast<Order>(between(0, 3)));
  }
}

TEST_P(MatmulTest, JoinsBlocksAlongEachAxis) {
  for (const Order a : {Order::kRows, Order::kColumns}) {
    for (const Order b : {Order::kRows, Order::kColumns}) {
      check(1, 19, 67, 530, a, b);
      check(1, 1100, 66, 5, a, b);
      check(1, 20, 600, 17, a, b);
      check(2, 5, 130, 70, a, b);
      check(1, 110, 3, 70, a, b);
      check(1, 20, 70, 0, a, b);
    }
  }
}

TEST_P(MatmulTest, ActivationsKeepNanAndTreatInfinityAsTheirFormulasDo) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  std::vector<float> x = {std::nanf(""), kInfinity, -kInfinity, 0, 1e-30F, -200, 200, -1e30F};
  for (int i = -1000; i < 1000; ++i) x.push_back(static_cast<float>(i) / 125);
  const auto n = static_cast<std::int64_t>(x.size());
  const float one = 1;
  for (int kind = 0; kind <= static_cast<int>(Activation::Kind::kGeluTanh); ++kind) {
    std::vector<float> c(n);
    const Matmul p{.m = 1,
                   .n = n,
                   .k = 1,
                   .a = {&one},
                   .c = c.data(),
                   .epilogue = {.activation = {static_cast<Activation::Kind>(kind)}}};
    matmul(machine, p, Matrix{x.data()});
    EXPECT_TRUE(are_close(c, reference(p, {x.data()}, c), 1e-6)) << "activation " << kind;
  }
}

TEST_P(MatmulTest, GivesTheSameBitsOnAnyNumberOfThreadsAndReusesItsScratch) {
  const std::vector<float> a = random_values(50 * 600);
  const std::vector<float> b = random_values(600 * 70);
  const auto product = [&](int threads) {
    host.threads = threads;
    std::vector<float> c(50 * 70);
    matmul(machine,
           {.m = 50, .n = 70, .k = 600, .a = {a.data(), 600}, .c = c.data(), .c_row_stride = 70},
           Matrix{b.data(), 70});
    return c;
  };
  const std::vector<float> threaded = product(5);
  const int allocations = host.allocations;
  EXPECT_EQ(product(1), threaded);
  EXPECT_EQ(host.allocations, allocations);
}

INSTANTIATE_AT_EACH_LEVEL(MatmulTest);

}  // namespace
}  // namespace opbridge::cpu
