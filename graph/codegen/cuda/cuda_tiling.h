// How a fused node's work is shared among a GPU's threads.
//
// An item is a few neighbours along the last axis, which one thread loads at once.
//
// - With no reduced axis, each thread takes one item.
// - Otherwise a team of threads in one block takes a row. Neighbouring threads always read
//   neighbouring memory, so a team lies along x if the last axis is reduced, and else along y.
// - If there are too few rows to fill the GPU, or they are very long, each is split into shares.
//   Each sweep is then a launch of its own, which leaves a result for each share. No atomics are
//   used, so results repeat.
// - With partial sums, a team takes a block of rows in turn, and keeps those sums in registers.
//
// Where sizes vary, the shape of a block is chosen for each plan, and the kernel reads `blockDim`.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "graph/codegen/loops.h"
#include "kernels/loader/cuda_module.h"

namespace opbridge {

struct CudaLaunches {
  /// One for each phase, or none if there is nothing to do.
  std::vector<CudaGrid> grids;
  /// If 1, there is one launch and it runs every phase.
  std::int64_t shares = 1;
  std::size_t workspace_bytes = 0;
};

struct CudaTiling {
  static constexpr std::int64_t kMostThreads = 512;

  struct Block {
    /// The threads that share a row, and how many such teams there are.
    std::int64_t team = 1;
    std::int64_t teams = 1;
  };

  CudaTiling() = default;
  /// `fused` has been through arrange_loops. `tensors` are the node's operands and then results.
  CudaTiling(const Fused& fused, const Sweeps& sweeps, const std::vector<DType>& tensors);

  [[nodiscard]] CudaLaunches launches(const Extents& extents) const;

  /// The most items that one thread takes of a row. For rows of a fixed length that are not split.
  [[nodiscard]] std::int64_t most_steps() const;

  /// The elements in an item.
  std::int64_t width = 1;
  /// By axis: its extent, in items if it is the last.
  Sizes counts;
  /// Of the kept axes and of the reduced ones. So with no reduced axis, a row is an item.
  Size rows = 1;
  Size row_items = 1;
  /// The rows that one team takes.
  Size rows_per_team = 1;

  bool teams_along_x = false;
  /// Set if it is the same in every plan.
  std::optional<Block> fixed_block;

  bool can_split = false;
  int sweep_count = 1;
  /// The reductions, and whether the last sweep has one, whose shares a further phase must merge.
  std::int64_t reductions = 0;
  bool ends_in_reduction = false;

 private:
  [[nodiscard]] Block block_for(std::int64_t row_count, std::int64_t items) const;
  [[nodiscard]] std::int64_t shares_for(std::int64_t row_count, std::int64_t items) const;
};

}  // namespace opbridge
