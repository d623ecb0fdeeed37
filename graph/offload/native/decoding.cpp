// A task is a block of keys, for all the heads that share them. It leaves each head's output over
// that block and the denominator of its softmax, and the blocks are then weighted and added.
#include "graph/offload/native/decoding.h"

#include <algorithm>
#include <cmath>
#include <span>
#include <tuple>
#include <vector>

#include "graph/offload/native/left_factor.h"

namespace opbridge::cpu {
namespace {

class DecodingAttention {
 public:
  DecodingAttention(const Machine& machine, const Attention& problem)
      : machine_(machine),
        routines_(machine.routines()),
        p_(problem),
        blocks_(divide_up(p_.keys, kBlockKeys)),
        outputs_(p_.batch * p_.heads * blocks_ * p_.width),
        denominators_(p_.batch * p_.heads * blocks_) {}

  void run() {
    // It waits for memory, so it counts as if it had more rows.
    const std::int64_t rows = p_.heads + 4 * p_.heads / p_.group;
    const double work = 2.0 * static_cast<double>(p_.batch * p_.keys * p_.width * rows);
    machine_.run(p_.batch * p_.heads / p_.group * blocks_, machine_.workers_for(work),
                 p_.group * kBlockKeys + query_floats() + key_floats(),
                 [&](std::int64_t task, Worker& worker) {
                   compute(task / blocks_ * p_.group, task % blocks_, worker.scratch);
                 });
    for (std::int64_t head = 0; head < p_.batch * p_.heads; ++head) merge(head);
  }

 private:
  static constexpr std::int64_t kBlockKeys = 128;

  // The scratch memory has the scores, and room to widen the queries and keys.
  [[nodiscard]] std::int64_t query_floats() const {
    return copy_floats_for(p_.group, p_.width, Precision::kFloat32);
  }
  [[nodiscard]] std::int64_t key_floats() const {
    return copy_floats_for(kBlockKeys, p_.width, Precision::kFloat32);
  }

  [[nodiscard]] WordRows as_floats(const Matrix& rows, std::int64_t count, float* spare) const {
    return as_words(machine_, rows, count, p_.width, Precision::kFloat32, spare);
  }

  /// Heads are counted on through the batch.
  void compute(std::int64_t first_head, std::int64_t block, float* scores) {
    const std::int64_t batch = first_head / p_.heads;
    const std::int64_t head = first_head % p_.heads;
    const std::int64_t first = block * kBlockKeys;
    const std::int64_t keys = std::min(kBlockKeys, p_.keys - first);
    float* const spare = scores + p_.group * kBlockKeys;
    const Matrix given_values = p_.value.from(batch, head / p_.group, first);
    const WordRows queries = as_floats({p_.query.at(batch, head, 0), p_.query.head_stride},
                                       p_.group, spare + key_floats());
    const WordRows key_rows = as_floats(p_.key.from(batch, head / p_.group, first), keys, spare);
    routines_.multiply_by_dots(
        {.rows = p_.group,
         .columns = keys,
         .a = queries.words,
         .depth = p_.width,
         .a_stride = queries.stride,
         .b = key_rows.words,
         .b_stride = key_rows.stride,
         .c = scores,
         .c_stride = kBlockKeys,
         .upcoming = given_values.data.as(),
         .upcoming_count = given_values.data.is_float() && p_.value.row_stride == p_.width
                               ? keys * p_.width
                               : 0});
    for (std::int64_t row = 0; row < p_.group; ++row) {
      const ConstPointer mask = p_.mask.at(batch, head + row, 0);
      routines_.softmax(
          {scores + row * kBlockKeys, 1, 0, keys, keys, 0, p_.scale, mask ? mask + first : mask},
          nullptr, &denominators_[(first_head + row) * blocks_ + block]);
    }
    const WordRows values = as_floats(given_values, keys, spare);
    const std::int64_t upcoming = p_.key.data.is_float() && p_.key.row_stride == p_.width
                                      ? std::min(kBlockKeys, p_.keys - first - keys)
                                      : 0;
    for (std::int64_t column = 0; column < p_.width; column += routines_.panel_width) {
      const std::int64_t columns = std::min(routines_.panel_width, p_.width - column);
      machine_.products().multiply(
          {.rows = p_.group,
           .columns = columns,
           .a = scores,
           .depth = keys,
           .a_stride = kBlockKeys,
           .b = values.words + column,
           .b_stride = values.stride,
           .c = &outputs_[(first_head * blocks_ + block) * p_.width + column],
           .c_stride = blocks_ * p_.width,
           .upcoming = p_.key.at(batch, head / p_.group, first + keys).as() + column * upcoming,
           .upcoming_count = columns * upcoming});
    }
  }

  void merge(std::int64_t head) {
    const std::span<Denominator> blocks(&denominators_[head * blocks_], blocks_);
    float peak = -HUGE_VALF;
    for (const Denominator& block : blocks)
      peak = block.total == 0 ? peak : std::max(peak, block.peak);
    double total = 0;
    for (Denominator& block : blocks) {
      if (block.total != 0) total += block.total *= std::exp(block.peak - peak);
    }
    if (total == 0) std::tie(peak, total) = std::pair(0.0F, 1.0);
    float* const output = &outputs_[head * blocks_ * p_.width];
    for (std::int64_t block = 0; block < blocks_; ++block) {
      const auto share = static_cast<float>(blocks[block].total / total);
      const float* const part = output + block * p_.width;
      for (std::int64_t i = 0; i < p_.width; ++i)
        output[i] = (block == 0 ? 0 : output[i]) + share * part[i];
    }
    routines_.copy_rows(
        {output, 0, 1, p_.output.at(head / p_.heads, head % p_.heads, 0), 0, 1, p_.width});
    if (!p_.log_sum_exp.data) return;
    *p_.log_sum_exp.at(head / p_.heads, head % p_.heads, 0).as() =
        peak + static_cast<float>(std::log(total));
  }

  const Machine& machine_;
  const Routines& routines_;
  const Attention& p_;
  std::int64_t blocks_;
  /// Both by head and then by block.
  std::vector<float> outputs_;
  std::vector<Denominator> denominators_;
};

}  // namespace

bool is_decoding(const Machine& machine, const Attention& problem) {
  return problem.queries == 1 && !problem.is_causal && problem.keys > 0 && problem.width > 0 &&
         problem.width % machine.routines().lanes == 0;
}

void attend_once(const Machine& machine, const Attention& problem) {
  DecodingAttention(machine, problem).run();
}

}  // namespace opbridge::cpu
