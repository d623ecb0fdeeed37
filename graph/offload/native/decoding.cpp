// A task is a block of keys, for all the heads that share them. It leaves each head's output over
// that block and the log-sum-exp of its scores, and the blocks are then weighted and added.
#include "graph/offload/native/decoding.h"

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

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
        logarithms_(p_.batch * p_.heads * blocks_) {}

  void run() {
    // It waits for memory, so it counts as if it had more rows.
    const std::int64_t rows = p_.heads + 4 * p_.heads / p_.group;
    const double work = 2.0 * static_cast<double>(p_.batch * p_.keys * p_.width * rows);
    machine_.run(p_.batch * p_.heads / p_.group * blocks_, machine_.workers_for(work),
                 p_.group * kBlockKeys, [&](std::int64_t task, Worker& worker) {
                   compute(task / blocks_ * p_.group, task % blocks_, worker.scratch);
                 });
    for (std::int64_t head = 0; head < p_.batch * p_.heads; ++head) merge(head);
  }

 private:
  static constexpr std::int64_t kBlockKeys = 128;

  /// Heads are counted on through the batch.
  void compute(std::int64_t first_head, std::int64_t block, float* scores) {
    const std::int64_t batch = first_head / p_.heads;
    const std::int64_t head = first_head % p_.heads;
    const std::int64_t first = block * kBlockKeys;
    const std::int64_t keys = std::min(kBlockKeys, p_.keys - first);
    const float* const values = p_.value.at(batch, head / p_.group, first);
    routines_.multiply_by_dots(
        {.rows = p_.group,
         .columns = keys,
         .a = p_.query.at(batch, head, 0),
         .depth = p_.width,
         .a_stride = p_.query.head_stride,
         .b = p_.key.at(batch, head / p_.group, first),
         .b_stride = p_.key.row_stride,
         .c = scores,
         .c_stride = kBlockKeys,
         .upcoming = values,
         .upcoming_count = p_.value.row_stride == p_.width ? keys * p_.width : 0});
    for (std::int64_t row = 0; row < p_.group; ++row) {
      logarithms_[(first_head + row) * blocks_ + block] = routines_.softmax(
          {scores + row * kBlockKeys, keys, keys, p_.scale,
           p_.mask.data != nullptr ? p_.mask.at(batch, head + row, 0) + first : nullptr});
    }
    const std::int64_t upcoming =
        p_.key.row_stride == p_.width ? std::min(kBlockKeys, p_.keys - first - keys) : 0;
    for (std::int64_t column = 0; column < p_.width; column += routines_.panel_width) {
      const std::int64_t columns = std::min(routines_.panel_width, p_.width - column);
      routines_.multiply(
          {.rows = p_.group,
           .columns = columns,
           .a = scores,
           .depth = keys,
           .a_stride = kBlockKeys,
           .b = values + column,
           .b_stride = p_.value.row_stride,
           .c = &outputs_[(first_head * blocks_ + block) * p_.width + column],
           .c_stride = blocks_ * p_.width,
           .upcoming = p_.key.at(batch, head / p_.group, first + keys) + column * upcoming,
           .upcoming_count = columns * upcoming});
    }
  }

  void merge(std::int64_t head) {
    const std::span<float> weights(&logarithms_[head * blocks_], blocks_);
    const float largest = std::ranges::max(weights);
    const float peak = largest == -HUGE_VALF ? 0 : largest;
    double total = 0;
    for (float& weight : weights) total += weight = std::exp(weight - peak);
    if (total == 0) total = 1;
    float* const output = p_.output.at(head / p_.heads, head % p_.heads, 0);
    std::fill_n(output, p_.width, 0.0F);
    const float* part = &outputs_[head * blocks_ * p_.width];
    for (const float weight : weights) {
      const auto share = static_cast<float>(weight / total);
      for (std::int64_t i = 0; i < p_.width; ++i) output[i] += share * *part++;
    }
    if (p_.log_sum_exp.data == nullptr) return;
    *p_.log_sum_exp.at(head / p_.heads, head % p_.heads, 0) =
        peak + static_cast<float>(std::log(total));
  }

  const Machine& machine_;
  const Routines& routines_;
  const Attention& p_;
  std::int64_t blocks_;
  /// Both by head and then by block.
  std::vector<float> outputs_;
  std::vector<float> logarithms_;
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
