#include "graph/codegen/cuda/cuda_tiling.h"

#include <algorithm>
#include <bit>

#include "kernels/base/error.h"

namespace opbridge {
namespace {

using Kind = Fused::Term::Kind;

constexpr std::int64_t kWarp = 32;
constexpr std::int64_t kFewestThreads = 128;
constexpr std::int64_t kMostThreads = 512;
/// About as many blocks as a large GPU runs at once.
constexpr std::int64_t kEnoughBlocks = 512;
/// The items that each thread must have before more threads, or more launches, are worth their
/// cost.
constexpr std::int64_t kItemsPerThread = 4;
constexpr std::int64_t kItemsPerShare = 8;

std::int64_t ceiling(std::int64_t size, std::int64_t step) { return (size + step - 1) / step; }

std::int64_t power_of_two(double wanted, std::int64_t least, std::int64_t most) {
  const double within = std::clamp(wanted, static_cast<double>(least), static_cast<double>(most));
  return static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(within)));
}

/// Enough for 16 bytes of the narrowest tensor that is contiguous, within reason.
std::int64_t width_of(const Fused& fused, const std::vector<DType>& tensors) {
  std::size_t narrowest = 16;
  const auto consider = [&](const Fused::Access& access) {
    if (access.strides.back() == 1)
      narrowest = std::min(narrowest, size_of(tensors[access.tensor]));
  };
  for (const Fused::Store& store : fused.stores) consider(store.access);
  for (const Fused::Term& term : fused.terms) {
    if (term.kind == Kind::kDot) return 1;
    std::ranges::for_each(term.accesses, consider);
  }
  auto width = static_cast<std::int64_t>(std::min<std::size_t>(16 / narrowest, 8));
  // Later rows would not be aligned.
  const std::optional<std::int64_t> extent = fused.domain.back().constant();
  while (extent && fused.domain.size() > 1 && *extent % width != 0) width /= 2;
  return width;
}

}  // namespace

CudaTiling::CudaTiling(const Fused& fused, const Sweeps& sweeps, const std::vector<DType>& tensors)
    : counts(fused.domain), teams_along_x(fused.reduced.back()), sweep_count(sweeps.count) {
  const bool has_rows = std::ranges::count(fused.reduced, true) != 0;
  if (!has_rows || teams_along_x) width = width_of(fused, tensors);
  counts.back() = Size::apply(Size::Op::kFloorDivide, counts.back() + (width - 1), width);
  for (std::size_t axis = 0; axis < counts.size(); ++axis) {
    Size& total = fused.reduced[axis] ? row_items : rows;
    total = total * counts[axis];
  }
  choose_block();
  reductions = std::ranges::count(fused.terms, Kind::kReduce, &Fused::Term::kind);
  ends_in_reduction = std::ranges::count(sweeps.levels, sweeps.count) != 0;
  can_split = has_rows && (!row_items.constant() ||
                           shares_for(rows.constant().value_or(1), *row_items.constant()) > 1);
}

void CudaTiling::choose_block() {
  const double items = row_items.typical();
  if (teams_along_x) {
    const bool has_few_rows = rows.typical() < kEnoughBlocks;
    threads_x = items <= kWarp ? power_of_two(items, 1, kWarp)
                               : power_of_two(has_few_rows ? items : items / kItemsPerThread, kWarp,
                                              kMostThreads);
    threads_y = ceiling(kFewestThreads, threads_x);
    return;
  }
  threads_x = power_of_two(rows.typical(), 1, kWarp);
  threads_y = power_of_two(items / kItemsPerThread, 1, kMostThreads / threads_x);
  threads_x = std::max(threads_x, kFewestThreads / threads_y);
}

std::int64_t CudaTiling::shares_for(std::int64_t row_count, std::int64_t items) const {
  const std::int64_t blocks = std::max<std::int64_t>(ceiling(row_count, rows_per_block()), 1);
  const std::int64_t shares = std::min(kEnoughBlocks / blocks, items / (team() * kItemsPerShare));
  return shares < 4 ? 1 : shares;
}

CudaLaunches CudaTiling::launches(const Extents& extents) const {
  const std::int64_t row_count = rows.evaluate(extents);
  const std::int64_t blocks = ceiling(row_count, rows_per_block());
  if (blocks == 0) return {};
  if (blocks > INT32_MAX) refuse("a kernel would need ", blocks, " blocks. Use smaller tensors.");
  const std::int64_t shares = can_split ? shares_for(row_count, row_items.evaluate(extents)) : 1;
  const auto grid = [&](std::int64_t depth) {
    return CudaGrid{
        {static_cast<std::uint32_t>(blocks), static_cast<std::uint32_t>(depth), 1},
        {static_cast<std::uint32_t>(threads_x), static_cast<std::uint32_t>(threads_y), 1}};
  };
  if (shares == 1) return {{grid(1)}};
  CudaLaunches split{std::vector(static_cast<std::size_t>(sweep_count), grid(shares)), shares,
                     static_cast<std::size_t>(reductions * row_count * shares) * sizeof(double)};
  if (ends_in_reduction) split.grids.push_back(grid(1));
  return split;
}

}  // namespace opbridge
