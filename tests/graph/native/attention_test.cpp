#include "graph/offload/native/attention.h"

#include <limits>

#include "graph/offload/native/attention_backward.h"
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
      score += double{value_at(p.query.at(batch, head, row), i)} *
               value_at(p.key.at(batch, head / p.group, key), i);
    }
    const double weight =
        std::exp(score * p.scale + (p.mask.data ? value_at(p.mask.at(batch, head, row), key) : 0));
    sum += weight;
    for (std::int64_t i = 0; i < p.width; ++i) {
      mixed[i] += weight * value_at(p.value.at(batch, head / p.group, key), i);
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

TEST_P(AttentionTest, InBfloat16TakesAnyMixOfDtypesAndItsGradientsFollowThoseOfFloat32) {
  for (int i = 0; i < 14; ++i) {
    SCOPED_TRACE(i);
    const std::int64_t queries = i % 4 == 1 ? 1 : between(1, 55);
    const std::int64_t keys = between(1, i < 3 ? 300 : 40);
    const std::int64_t width = queries == 1 ? 16 : between(1, i == 4 ? 70 : 18);
    Attention p{1, 2, 2, queries, keys, width, 0.4F, i % 3 == 0};
    std::vector<float> inputs[] = {random_values(2 * queries * width), random_values(keys * width),
                                   random_values(keys * width), random_values(queries * keys),
                                   random_values(2 * queries * width)};
    for (std::vector<float>& values : inputs)
      std::ranges::transform(values, values.begin(), rounded);
    std::fill(inputs[3].begin() + keys / 3 + 1, inputs[3].begin() + keys, -kInfinity);
    const auto run = [&](const Machine& on, Precision precision) {
      const auto type = [&] {
        return precision == Precision::kFloat32 ? precision : random_type();
      };
      Stored query(inputs[0], type());
      Stored key(inputs[1], type());
      Stored value(inputs[2], type());
      Stored mask(inputs[3], type());
      Stored given(inputs[4], precision);
      Stored results[] = {{inputs[0], precision},
                          {inputs[0], precision},
                          {inputs[1], precision},
                          {inputs[1], precision}};
      std::vector<float> logarithms(2 * queries);
      p.precision = precision;
      p.query = {*query, 0, queries * width, width};
      p.key = {*key, 0, 0, width};
      p.value = {*value, 0, 0, width};
      p.mask = {*mask, 0, 0, keys};
      p.output = {*results[0], 0, queries * width, width};
      p.log_sum_exp = {logarithms.data(), 0, queries, 1};
      attend(on, p);
      attend_backward(on, {p,
                           {*given, 0, queries * width, width},
                           {*results[1], 0, queries * width, width},
                           {*results[2], 0, 0, width},
                           {*results[3], 0, 0, width}});
      std::vector<float> all;
      for (const Stored& result : results)
        std::ranges::copy(result.floats(), std::back_inserter(all));
      return all;
    };
    const std::vector<float> wide = run(machine, Precision::kFloat32);
    for (const Machine& on : {machine, plain_machine})
      EXPECT_TRUE(are_close(run(on, Precision::kBFloat16), {wide.begin(), wide.end()}, 0.02, 0.01));
  }
}

INSTANTIATE_AT_EACH_LEVEL(AttentionTest);

}  // namespace
}  // namespace opbridge::cpu
