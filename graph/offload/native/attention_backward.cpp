// With S the scores, P their softmax and G the output's gradient:
//
//     dV = P^T G      dS = scale * P * (G V^T - sum(G * output))      dQ = dS K      dK = dS^T Q
#include "graph/offload/native/attention_backward.h"

#include <algorithm>
#include <utility>

namespace opbridge::cpu {
namespace {

/// A task is all the heads that share some keys, since they add to the same gradients. It takes the
/// keys a block at a time, and for each of those the queries a block at a time.
class BackwardAttention {
 public:
  BackwardAttention(const Machine& machine, const AttentionGradients& problem)
      : machine_(machine),
        routines_(machine.routines()),
        g_(problem),
        p_(problem.forward),
        rows_(p_.is_causal && p_.queries <= 256 ? kMostRows / 2 : kMostRows),
        padded_width_(round_up(p_.width, kLineFloats)) {}

  void run() const {
    const std::int64_t groups = p_.heads / p_.group;
    const double work = 5.0 * static_cast<double>(p_.batch * p_.heads * p_.queries) *
                        static_cast<double>(p_.keys * (p_.width + 8));
    const std::int64_t floats =
        (3 * kMostKeys + 2 * kMostRows) * padded_width_ + 2 * kMostRows * kStride;
    machine_.run(p_.batch * groups, machine_.workers_for(work), floats,
                 [&](std::int64_t task, Worker& worker) {
                   compute(task / groups, task % groups, worker.scratch);
                 });
  }

 private:
  static constexpr std::int64_t kMostRows = 48;
  static constexpr std::int64_t kMostKeys = 256;
  /// Between rows of scores. A power of two would put a column's elements into few cache sets.
  static constexpr std::int64_t kStride = kMostKeys + kLineFloats;

  /// Rows of a head.
  struct Rows {
    std::int64_t batch, head, first, count;

    template <class Element>
    [[nodiscard]] Element* in(const Heads<Element>& heads) const {
      return heads.at(batch, head, first);
    }
  };

  /// A right operand, in panels.
  struct Packed {
    float* data;
    std::int64_t depth, columns;
  };

  struct Scratch {
    Packed keys_across, values_across, keys;
    float *queries, *given, *weights, *gradients;
  };

  [[nodiscard]] Packed pack(const Slab& whole, float* to) const {
    for (std::int64_t column = 0; column < whole.width; column += routines_.panel_width) {
      Slab panel = whole;
      panel.data += column * whole.width_stride;
      panel.width = std::min(routines_.panel_width, whole.width - column);
      routines_.pack_panel(panel, to + column * whole.depth);
    }
    return {to, whole.depth, whole.width};
  }

  [[nodiscard]] Packed pack_rows(const Heads<const float>& heads, const Rows& rows,
                                 float* to) const {
    return pack({rows.in(heads), rows.count, heads.row_stride, p_.width, 1}, to);
  }

  [[nodiscard]] Packed pack_across(const Heads<const float>& heads, const Rows& rows,
                                   float* to) const {
    return pack({rows.in(heads), p_.width, 1, rows.count, heads.row_stride}, to);
  }

  /// `whole` has all but `b`, and may use fewer of its rows and columns than there are.
  void multiply(const PanelProduct& whole, const Packed& b, bool adds) const {
    for (std::int64_t column = 0; column < whole.columns; column += routines_.panel_width) {
      PanelProduct product = whole;
      product.columns = std::min(routines_.panel_width, whole.columns - column);
      product.b = b.data + column * b.depth;
      product.b_stride =
          round_up(std::min(routines_.panel_width, b.columns - column), routines_.lanes);
      product.c += column;
      continue_sum(product, !adds, true);
      routines_.multiply(product);
    }
  }

  void clear(const Heads<float>& heads, const Rows& rows) const {
    for (std::int64_t row = 0; row < rows.count; ++row)
      std::fill_n(rows.in(heads) + row * heads.row_stride, p_.width, 0.0F);
  }

  void compute(std::int64_t batch, std::int64_t group, float* memory) const {
    const auto take = [&](std::int64_t floats) { return std::exchange(memory, memory + floats); };
    float* const packed = take(3 * kMostKeys * padded_width_);
    Scratch scratch{.queries = take(kMostRows * padded_width_),
                    .given = take(kMostRows * padded_width_),
                    .weights = take(kMostRows * kStride),
                    .gradients = take(kMostRows * kStride)};
    for (std::int64_t head = group * p_.group; p_.keys == 0 && head < (group + 1) * p_.group;
         ++head) {
      clear(g_.query, {batch, head, 0, p_.queries});
    }
    for (std::int64_t key = 0; key < p_.keys; key += kMostKeys) {
      const Rows keys{batch, group, key, std::min(kMostKeys, p_.keys - key)};
      clear(g_.key, keys);
      clear(g_.value, keys);
      scratch.keys_across = pack_across(p_.key, keys, packed);
      scratch.values_across = pack_across(p_.value, keys, packed + kMostKeys * padded_width_);
      scratch.keys = pack_rows(p_.key, keys, packed + 2 * kMostKeys * padded_width_);
      for (std::int64_t head = group * p_.group; head < (group + 1) * p_.group; ++head) {
        for (std::int64_t row = p_.is_causal ? key : 0; row < p_.queries; row += rows_) {
          compute({batch, head, row, std::min(rows_, p_.queries - row)}, keys, scratch);
        }
      }
    }
  }

  void compute(const Rows& queries, Rows keys, const Scratch& scratch) const {
    if (p_.is_causal) keys.count = std::min(keys.count, queries.first + queries.count - keys.first);
    const auto by_keys = [&](const Heads<const float>& left, const Packed& right, float* to) {
      multiply({.rows = queries.count,
                .columns = round_up(keys.count, routines_.lanes),
                .a = queries.in(left),
                .depth = p_.width,
                .a_stride = left.row_stride,
                .c = to,
                .c_stride = kStride},
               right, false);
    };
    by_keys(p_.query, scratch.keys_across, scratch.weights);
    by_keys(g_.given, scratch.values_across, scratch.gradients);
    for (std::int64_t row = 0; row < queries.count; ++row)
      differentiate(queries, row, keys, scratch);

    multiply({.rows = queries.count,
              .columns = p_.width,
              .a = scratch.gradients,
              .depth = keys.count,
              .a_stride = kStride,
              .c = queries.in(g_.query),
              .c_stride = g_.query.row_stride},
             scratch.keys, keys.first != 0);
    const auto by_queries = [&](const float* left, const Packed& right, const Heads<float>& to) {
      multiply({.rows = keys.count,
                .columns = p_.width,
                .a = left,
                .a_step = kStride,
                .depth = queries.count,
                .a_stride = 1,
                .c = keys.in(to),
                .c_stride = to.row_stride},
               right, true);
    };
    by_queries(scratch.gradients, pack_rows(p_.query, queries, scratch.queries), g_.key);
    by_queries(scratch.weights, pack_rows(g_.given, queries, scratch.given), g_.value);
  }

  void differentiate(const Rows& queries, std::int64_t row, const Rows& keys,
                     const Scratch& scratch) const {
    const Rows own{queries.batch, queries.head, queries.first + row, 1};
    routines_.softmax_backward({
        .scores = {scratch.weights + row * kStride, keys.count,
                   p_.is_causal ? std::min(keys.count, own.first + 1 - keys.first) : keys.count,
                   p_.scale, p_.mask.data != nullptr ? own.in(p_.mask) + keys.first : nullptr},
        .gradients = scratch.gradients + row * kStride,
        .log_sum_exp = *own.in(p_.log_sum_exp),
        .output = own.in(p_.output),
        .output_gradient = own.in(g_.given),
        .width = p_.width,
    });
  }

  const Machine& machine_;
  const Routines& routines_;
  const AttentionGradients& g_;
  const Attention& p_;
  std::int64_t rows_;
  std::int64_t padded_width_;
};

}  // namespace

void attend_backward(const Machine& machine, const AttentionGradients& problem) {
  BackwardAttention(machine, problem).run();
}

}  // namespace opbridge::cpu
