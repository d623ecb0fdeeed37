#include "graph/offload/native/attention.h"

#include <algorithm>
#include <cmath>

#include "graph/offload/native/decoding.h"

namespace opbridge::cpu {
namespace {

constexpr std::int64_t kMostQueries = 24;

/// A task is a block of one head's queries. A worker's scratch memory holds that head's keys and
/// values, packed, and the block's scores.
class BlockedAttention {
 public:
  BlockedAttention(const Machine& machine, const Attention& problem)
      : machine_(machine),
        routines_(machine.routines()),
        p_(problem),
        block_(even_block(p_.queries, kMostQueries, kTileRows)),
        padded_keys_(round_up(p_.keys, kLineFloats)),
        packed_floats_(padded_keys_ * round_up(p_.width, kLineFloats)) {}

  void run() const {
    const std::int64_t blocks = divide_up(p_.queries, block_);
    const double work = 2.0 * static_cast<double>(p_.batch * p_.heads * p_.queries) *
                        static_cast<double>(p_.keys * (p_.width + 8));
    machine_.run(
        p_.batch * p_.heads * blocks, machine_.workers_for(work),
        2 * packed_floats_ + block_ * padded_keys_, [&](std::int64_t task, Worker& worker) {
          const std::int64_t batch = task / blocks / p_.heads;
          const std::int64_t head = task / blocks % p_.heads;
          if (const std::int64_t shared = task / blocks / p_.group; worker.held != shared) {
            pack(batch, head / p_.group, worker.scratch);
            worker.held = shared;
          }
          compute(batch, head, task % blocks * block_, worker.scratch);
        });
  }

 private:
  [[nodiscard]] std::int64_t panel(std::int64_t first, std::int64_t count) const {
    return std::min(routines_.panel_width, count - first);
  }

  void pack(std::int64_t batch, std::int64_t head, float* scratch) const {
    for (std::int64_t key = 0; key < p_.keys; key += routines_.panel_width) {
      routines_.pack_panel(
          {p_.key.at(batch, head, key), p_.width, 1, panel(key, p_.keys), p_.key.row_stride},
          scratch + key * p_.width);
    }
    for (std::int64_t column = 0; column < p_.width; column += routines_.panel_width) {
      routines_.pack_panel({p_.value.at(batch, head, 0) + column, p_.keys, p_.value.row_stride,
                            panel(column, p_.width), 1},
                           scratch + packed_floats_ + column * p_.keys);
    }
  }

  void compute(std::int64_t batch, std::int64_t head, std::int64_t first, float* scratch) const {
    const std::int64_t rows = std::min(block_, p_.queries - first);
    const std::int64_t keys = p_.is_causal ? std::min(p_.keys, first + rows) : p_.keys;
    float* const scores = scratch + 2 * packed_floats_;
    for (std::int64_t key = 0; key < keys; key += routines_.panel_width) {
      routines_.multiply({.rows = rows,
                          .columns = round_up(panel(key, keys), routines_.lanes),
                          .a = p_.query.at(batch, head, first),
                          .depth = p_.width,
                          .a_stride = p_.query.row_stride,
                          .b = scratch + key * p_.width,
                          .b_stride = round_up(panel(key, p_.keys), routines_.lanes),
                          .c = scores + key,
                          .c_stride = padded_keys_});
    }
    for (std::int64_t row = first; row < first + rows; ++row) {
      const float log_sum_exp =
          routines_.softmax({scores + (row - first) * padded_keys_, keys,
                             p_.is_causal ? std::min(keys, row + 1) : keys, p_.scale,
                             p_.mask.data != nullptr ? p_.mask.at(batch, head, row) : nullptr});
      if (p_.log_sum_exp.data == nullptr) continue;
      *p_.log_sum_exp.at(batch, head, row) = log_sum_exp == -HUGE_VALF ? 0 : log_sum_exp;
    }
    for (std::int64_t column = 0; column < p_.width; column += routines_.panel_width) {
      routines_.multiply({.rows = rows,
                          .columns = panel(column, p_.width),
                          .a = scores,
                          .depth = keys,
                          .a_stride = padded_keys_,
                          .b = scratch + packed_floats_ + column * p_.keys,
                          .b_stride = round_up(panel(column, p_.width), routines_.lanes),
                          .c = p_.output.at(batch, head, first) + column,
                          .c_stride = p_.output.row_stride});
    }
  }

  const Machine& machine_;
  const Routines& routines_;
  const Attention& p_;
  std::int64_t block_;
  std::int64_t padded_keys_;
  std::int64_t packed_floats_;
};

}  // namespace

void attend(const Machine& machine, const Attention& problem) {
  if (is_decoding(machine, problem)) return attend_once(machine, problem);
  BlockedAttention(machine, problem).run();
}

}  // namespace opbridge::cpu
