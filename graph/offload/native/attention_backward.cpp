// With S the scores, P their softmax and G the output's gradient:
//
//     dV = P^T G      dS = scale * P * (G V^T - sum(G * output))      dQ = dS K      dK = dS^T Q
#include "graph/offload/native/attention_backward.h"

#include <algorithm>
#include <utility>

#include "graph/offload/native/panels.h"

namespace opbridge::cpu {
namespace {

/// A task is all the heads that share some keys, since they add to the same gradients. It takes the
/// keys a block at a time, and for each of those the queries a block at a time.
class BackwardAttention {
 public:
  BackwardAttention(const Machine& machine, const AttentionGradients& problem)
      : machine_(machine),
        routines_(machine.routines()),
        multiplier_(machine, problem.forward.precision),
        g_(problem),
        p_(problem.forward),
        is_narrow_(p_.precision != Precision::kFloat32),
        rows_(p_.is_causal && p_.queries <= 256 ? kMostRows / 2 : kMostRows),
        padded_width_(round_up(p_.width, kLineFloats)) {}

  void run() const {
    const std::int64_t groups = p_.heads / p_.group;
    const double work = 5.0 * static_cast<double>(p_.batch * p_.heads * p_.queries) *
                        static_cast<double>(p_.keys * (p_.width + 8));
    std::int64_t floats = 0;
    lay_out([&](std::int64_t count) -> float* {
      floats += count;
      return nullptr;
    });
    machine_.run(p_.batch * groups, machine_.workers_for(work), floats,
                 [&](std::int64_t task, Worker& worker) {
                   float* next = worker.scratch;
                   compute(task / groups, task % groups, lay_out([&](std::int64_t count) {
                             return std::exchange(next, next + count);
                           }));
                 });
  }

 private:
  static constexpr std::int64_t kMostRows = kMostScoreRows;
  static constexpr std::int64_t kMostKeys = 256;
  /// Between rows of scores. A power of two would put a column's elements into few cache sets.
  static constexpr std::int64_t kStride = kMostKeys + kLineFloats;

  /// Rows of a head.
  struct Rows {
    std::int64_t batch, head, first, count;

    template <class Start>
    [[nodiscard]] Start in(const Heads<Start>& heads) const {
      return heads.at(batch, head, first);
    }
  };

  /// Where a gradient is summed in float32.
  struct Sums {
    float* data;
    std::int64_t stride;
  };

  struct Scratch {
    float *packed_keys, *right, *left, *weights, *gradients;
    /// For gradients that are narrow: the task's queries', and the block's keys' and values'.
    float *query_sums, *key_sums, *value_sums;
  };

  /// A block of keys.
  struct Keys {
    Rows rows;
    Panels across, values_across, down;
    Sums key_sums, value_sums;
  };

  template <class Take>
  Scratch lay_out(const Take& take) const {
    const std::int64_t sum_width = is_narrow_ ? padded_width_ : 0;
    return {take(3 * kMostKeys * padded_width_),
            take(kMostRows * padded_width_),
            take(copy_floats_for(kMostRows, std::max(p_.width, kMostKeys), p_.precision)),
            take(kMostRows * kStride),
            take(kMostRows * kStride),
            take(p_.group * p_.queries * sum_width),
            take(kMostKeys * sum_width),
            take(kMostKeys * sum_width)};
  }

  [[nodiscard]] Panels pack_down(const Heads<ConstPointer>& heads, const Rows& rows,
                                 float* to) const {
    return multiplier_.pack({rows.in(heads), rows.count, heads.row_stride, p_.width, 1}, to);
  }

  [[nodiscard]] Panels pack_across(const Heads<ConstPointer>& heads, const Rows& rows,
                                   float* to) const {
    return multiplier_.pack({rows.in(heads), p_.width, 1, rows.count, heads.row_stride}, to);
  }

  [[nodiscard]] Sums sums_of(const Heads<Pointer>& heads, const Rows& rows, float* spare) const {
    return is_narrow_ ? Sums{spare, padded_width_} : Sums{rows.in(heads).as(), heads.row_stride};
  }

  [[nodiscard]] Sums query_sums(const Rows& rows, const Scratch& scratch) const {
    const std::int64_t row = rows.head % p_.group * p_.queries + rows.first;
    return sums_of(g_.query, rows, scratch.query_sums + (is_narrow_ ? row * padded_width_ : 0));
  }

  [[nodiscard]] Sums cleared(const Sums& sums, std::int64_t rows) const {
    for (std::int64_t row = 0; row < rows; ++row)
      std::fill_n(sums.data + row * sums.stride, p_.width, 0.0F);
    return sums;
  }

  void deliver(const Sums& sums, const Heads<Pointer>& heads, const Rows& rows) const {
    if (!is_narrow_) return;
    routines_.copy_rows(
        {sums.data, sums.stride, 1, rows.in(heads), heads.row_stride, rows.count, p_.width});
  }

  void compute(std::int64_t batch, std::int64_t group, const Scratch& scratch) const {
    const std::int64_t first_head = group * p_.group;
    for (std::int64_t key = 0; key < p_.keys; key += kMostKeys) {
      const Rows rows{batch, group, key, std::min(kMostKeys, p_.keys - key)};
      const Keys keys{rows,
                      pack_across(p_.key, rows, scratch.packed_keys),
                      pack_across(p_.value, rows, scratch.packed_keys + kMostKeys * padded_width_),
                      pack_down(p_.key, rows, scratch.packed_keys + 2 * kMostKeys * padded_width_),
                      cleared(sums_of(g_.key, rows, scratch.key_sums), rows.count),
                      cleared(sums_of(g_.value, rows, scratch.value_sums), rows.count)};
      for (std::int64_t head = first_head; head < first_head + p_.group; ++head) {
        for (std::int64_t row = p_.is_causal ? key : 0; row < p_.queries; row += rows_) {
          compute({batch, head, row, std::min(rows_, p_.queries - row)}, keys, scratch);
        }
      }
      deliver(keys.key_sums, g_.key, rows);
      deliver(keys.value_sums, g_.value, rows);
    }
    for (std::int64_t head = first_head; head < first_head + p_.group; ++head) {
      const Rows all{batch, head, 0, p_.queries};
      const Sums sums = query_sums(all, scratch);
      deliver(p_.keys == 0 ? cleared(sums, p_.queries) : sums, g_.query, all);
    }
  }

  void compute(const Rows& queries, const Keys& block, const Scratch& scratch) const {
    Rows keys = block.rows;
    if (p_.is_causal) keys.count = std::min(keys.count, queries.first + queries.count - keys.first);
    const auto by_keys = [&](const Heads<ConstPointer>& heads, const Panels& right, float* to) {
      const WordRows left = as_words(machine_, {queries.in(heads), heads.row_stride}, queries.count,
                                     p_.width, p_.precision, scratch.left);
      multiplier_.multiply({.rows = queries.count,
                            .columns = round_up(keys.count, routines_.lanes),
                            .a = left.words,
                            .depth = right.depth,
                            .a_stride = left.stride,
                            .c = to,
                            .c_stride = kStride,
                            .c_is_cached = true},
                           right);
    };
    by_keys(p_.query, block.across, scratch.weights);
    by_keys(g_.given, block.values_across, scratch.gradients);
    differentiate(queries, keys, scratch);

    const WordRows gradients = as_words(machine_, {scratch.gradients, kStride}, queries.count,
                                        keys.count, p_.precision, scratch.left);
    const Sums sums = query_sums(queries, scratch);
    multiplier_.multiply({.rows = queries.count,
                          .columns = p_.width,
                          .a = gradients.words,
                          .depth = multiplier_.words(keys.count),
                          .a_stride = gradients.stride,
                          .c = sums.data,
                          .c_stride = sums.stride},
                         block.down, keys.first != 0);
    add_by_queries(scratch.gradients, p_.query, queries, keys, block.key_sums, scratch);
    add_by_queries(scratch.weights, g_.given, queries, keys, block.value_sums, scratch);
  }

  /// to += scores^T * heads
  void add_by_queries(const float* scores, const Heads<ConstPointer>& heads, const Rows& queries,
                      const Rows& keys, const Sums& to, const Scratch& scratch) const {
    // A wide panel is a left factor that lies by columns.
    if (is_narrow_) {
      machine_.products(p_.precision)
          .pack_panel({scores, queries.count, kStride, keys.count, 1}, scratch.left);
    }
    multiplier_.multiply({.rows = keys.count,
                          .columns = p_.width,
                          .a = is_narrow_ ? scratch.left : scores,
                          .a_step = is_narrow_ ? round_up(keys.count, routines_.lanes) : kStride,
                          .depth = multiplier_.words(queries.count),
                          .a_stride = 1,
                          .c = to.data,
                          .c_stride = to.stride},
                         pack_down(heads, queries, scratch.right), true);
  }

  void differentiate(const Rows& queries, const Rows& keys, const Scratch& scratch) const {
    const ConstPointer mask = queries.in(p_.mask);
    routines_.softmax_backward({
        .scores = {scratch.weights, queries.count, kStride, keys.count,
                   p_.is_causal ? queries.first + 1 - keys.first : keys.count, p_.is_causal ? 1 : 0,
                   p_.scale, mask ? mask + keys.first : mask, p_.mask.row_stride},
        .gradients = scratch.gradients,
        .log_sum_exp = queries.in(p_.log_sum_exp).as(),
        .log_sum_exp_stride = p_.log_sum_exp.row_stride,
        .output = queries.in(p_.output),
        .output_stride = p_.output.row_stride,
        .output_gradient = queries.in(g_.given),
        .output_gradient_stride = g_.given.row_stride,
        .width = p_.width,
    });
  }

  const Machine& machine_;
  const Routines& routines_;
  PanelMultiplier multiplier_;
  const AttentionGradients& g_;
  const Attention& p_;
  bool is_narrow_;
  std::int64_t rows_;
  std::int64_t padded_width_;
};

}  // namespace

void attend_backward(const Machine& machine, const AttentionGradients& problem) {
  BackwardAttention(machine, problem).run();
}

}  // namespace opbridge::cpu
