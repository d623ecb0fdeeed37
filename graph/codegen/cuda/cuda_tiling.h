// How a fused node's work is shared among a GPU's threads.
//
// An item is a few neighbours along the last axis, which one thread loads at once.
//
// - With no reduced axis, each thread takes one item.
// - Otherwise a team of threads in one block takes a row. Neighbouring threads always read
//   neighbouring memory, so a team lies along x if the last axis is reduced, and else along y.
// - If there are too few rows to fill the GPU, each is split into shares, and each sweep is a
// launch
//   of its own, which leaves a result for each share. No atomics are used, so results repeat.
#pragma once

#include <cstddef>
#include <cstdint>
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
  CudaTiling() = default;
  /// `fused` has been through arrange_loops. `tensors` are the node's operands and then results.
  CudaTiling(const Fused& fused, const Sweeps& sweeps, const std::vector<DType>& tensors);

  [[nodiscard]] std::int64_t team() const { return teams_along_x ? threads_x : threads_y; }
  [[nodiscard]] std::int64_t rows_per_block() const { return threads_x * threads_y / team(); }

  [[nodiscard]] CudaLaunches launches(const Extents& extents) const;

  /// The elements in an item.
  std::int64_t width = 1;
  /// By axis: its extent, in items if it is the last.
  Sizes counts;
  /// Of the kept axes and of the reduced ones. So with no reduced axis, a row is an item.
  Size rows = 1;
  Size row_items = 1;

  std::int64_t threads_x = 1;
  std::int64_t threads_y = 1;
  bool teams_along_x = false;

  bool can_split = false;
  int sweep_count = 1;
  /// The reductions, and whether the last sweep has one, whose shares a further phase must merge.
  std::int64_t reductions = 0;
  bool ends_in_reduction = false;

 private:
  void choose_block();
  [[nodiscard]] std::int64_t shares_for(std::int64_t row_count, std::int64_t items) const;
};

}  // namespace opbridge
