#include "graph/offload/native/attention.h"

#include <algorithm>
#include <cmath>

#include "graph/offload/native/decoding.h"
#include "graph/offload/native/panels.h"

namespace opbridge::cpu {
namespace {

constexpr std::int64_t kMostQueries = 24;

/// A task is a block of one head's queries. A worker's scratch memory holds that head's keys and
/// values, packed, then the block's scores and its queries.
class BlockedAttention {
 public:
  BlockedAttention(const Machine& machine, const Attention& problem)
      : machine_(machine),
        multiplier_(machine, problem.precision),
        p_(problem),
        block_(even_block(p_.queries, kMostQueries, kTileRows)),
        padded_keys_(round_up(p_.keys, kLineFloats)),
        packed_floats_(padded_keys_ * round_up(p_.width, kLineFloats)) {}

  void run() const {
    const std::int64_t blocks = divide_up(p_.queries, block_);
    const double work = 2.0 * static_cast<double>(p_.batch * p_.heads * p_.queries) *
                        static_cast<double>(p_.keys * (p_.width + 8));
    const std::int64_t floats = 2 * packed_floats_ + block_ * padded_keys_ +
                                copy_floats_for(block_, p_.width, p_.precision);
    machine_.run(p_.batch * p_.heads * blocks, machine_.workers_for(work), floats,
                 [&](std::int64_t task, Worker& worker) {
                   const std::int64_t batch = task / blocks / p_.heads;
                   const std::int64_t head = task / blocks % p_.heads;
                   if (const std::int64_t shared = task / blocks / p_.group;
                       worker.held != shared) {
                     pack(batch, head / p_.group, worker.scratch);
                     worker.held = shared;
                   }
                   compute(batch, head, task % blocks * block_, worker.scratch);
                 });
  }

 private:
  void pack(std::int64_t batch, std::int64_t head, float* scratch) const {
    multiplier_.pack({p_.key.at(batch, head, 0), p_.width, 1, p_.keys, p_.key.row_stride}, scratch);
    multiplier_.pack({p_.value.at(batch, head, 0), p_.keys, p_.value.row_stride, p_.width, 1},
                     scratch + packed_floats_);
  }

  void compute(std::int64_t batch, std::int64_t head, std::int64_t first, float* scratch) const {
    const std::int64_t rows = std::min(block_, p_.queries - first);
    const std::int64_t keys = p_.is_causal ? std::min(p_.keys, first + rows) : p_.keys;
    float* const scores = scratch + 2 * packed_floats_;
    float* const spare = scores + block_ * padded_keys_;
    const WordRows queries =
        as_words(machine_, p_.query.from(batch, head, first), rows, p_.width, p_.precision, spare);
    multiplier_.multiply({.rows = rows,
                          .columns = round_up(keys, machine_.routines().lanes),
                          .a = queries.words,
                          .depth = multiplier_.words(p_.width),
                          .a_stride = queries.stride,
                          .c = scores,
                          .c_stride = padded_keys_,
                          .c_is_cached = true},
                         {scratch, multiplier_.words(p_.width), p_.keys});
    Quantization row_shares[kMostQueries];
    Quantization* const shares = p_.precision == Precision::kFloat32 ? nullptr : row_shares;
    Denominator denominators[kMostQueries];
    machine_.routines().softmax(
        {scores, rows, padded_keys_, keys, p_.is_causal ? first + 1 : keys, p_.is_causal ? 1 : 0,
         p_.scale, p_.mask.at(batch, head, first), p_.mask.row_stride},
        shares, denominators);
    for (std::int64_t row = 0; p_.log_sum_exp.data && row < rows; ++row) {
      const auto [peak, total] = denominators[row];
      *p_.log_sum_exp.at(batch, head, first + row).as() = total == 0 ? 0 : peak + std::log(total);
    }
    multiplier_.multiply({.rows = rows,
                          .columns = p_.width,
                          .a = scores,
                          .depth = multiplier_.words(keys),
                          .a_stride = padded_keys_,
                          .c = p_.output.at(batch, head, first),
                          .c_stride = p_.output.row_stride,
                          .quantizations = shares},
                         {scratch + packed_floats_, multiplier_.words(p_.keys), p_.width});
  }

  const Machine& machine_;
  PanelMultiplier multiplier_;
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
