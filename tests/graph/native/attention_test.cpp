#include "graph/offload/native/attention.h"

#include <limits>

#include "tests/graph/native/fixture.h"

namespace opbridge::cpu {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

using AttentionTest = CpuTest;

/// Appends one query's output, and the log-sum-exp of its scores.
void attend_slowly(const Attention& p, std::int64_t batch, std::int64_t head, std::int64_t row,
                   std::vector<double>& outputs, std::vector<double>& logarithms) {
  std::vector<double> mixed(p.width);
  double sum = 0;
  for (std::int64_t key = 0; key < p.keys && (!p.is_causal || key <= row); ++key) {
    double score = 0;
    for (std::int64_t i = 0; i < p.width; ++i) {
      score += double{p.query.at(batch, head, row)[i]} * p.key.at(batch, head / p.group, key)[i];
    }
    const double weight =
        std::exp(score * p.scale + (p.mask.data != nullptr ? p.mask.at(batch, head, row)[key] : 0));
    sum += weight;
    for (std::int64_t i = 0; i < p.width; ++i) {
      mixed[i] += weight * p.value.at(batch, head / p.group, key)[i];
    }
  }
  for (const double value : mixed) outputs.push_back(sum == 0 ? 0 : value / sum);
  logarithms.push_back(sum == 0 ? 0 : std::log(sum));
}

TEST_P(AttentionTest, MatchesTheDefinitionWithMasksGroupsAndNan) {
  for (int i = 0; i < 24; ++i) {
    const std::int64_t group = between(1, 2);
    Attention p{between(1, 2),  2,
                group,          between(1, 40),
                between(1, 80), between(1, i % 6 == 0 ? 70 : 18),
                0.7F,           i % 3 == 0};
    const std::int64_t rows = p.batch * p.heads * p.queries;
    const std::int64_t token = p.heads / group * p.width;
    std::vector<float> query = random_values(rows * p.width);
    const std::vector<float> key = random_values(p.batch * p.keys * token);
    const std::vector<float> value = random_values(p.batch * p.keys * token);
    std::vector<float> mask = random_values(p.queries * p.keys);
    std::vector<float> output(query.size());
    std::vector<float> logarithms(rows);
    std::ranges::replace_if(mask, [](float x) { return x < -0.5F; }, -kInfinity);
    std::fill_n(mask.begin(), p.keys, -kInfinity);
    query.back() = std::nanf("");
    p.query = {query.data(), p.heads * p.queries * p.width, p.queries * p.width, p.width};
    p.key = {key.data(), p.keys * token, p.width, token};
    p.value = {value.data(), p.keys * token, p.width, token};
    p.mask = {i % 2 == 0 ? mask.data() : nullptr, 0, 0, p.keys};
    p.output = {output.data(), p.query.batch_stride, p.query.head_stride, p.width};
    p.log_sum_exp = {logarithms.data(), p.heads * p.queries, p.queries, 1};

    attend(machine, p);

    std::vector<double> expected;
    std::vector<double> expected_logarithms;
    for (std::int64_t row = 0; row < rows; ++row) {
      attend_slowly(p, row / p.queries / p.heads, row / p.queries % p.heads, row % p.queries,
                    expected, expected_logarithms);
    }
    EXPECT_TRUE(are_close(output, expected, 2e-6)) << "case " << i;
    EXPECT_TRUE(are_close(logarithms, expected_logarithms, 4e-6)) << "case " << i;
  }
}

INSTANTIATE_AT_EACH_LEVEL(AttentionTest);

}  // namespace
}  // namespace opbridge::cpu
