#include "graph/codegen/cuda/cuda_tiling.h"

#include <algorithm>
#include <bit>

#include "kernels/base/error.h"

namespace opbridge {
namespace {

constexpr std::int64_t kWarp = 32;
constexpr std::int64_t kFewestThreads = 128;
/// About as many blocks as a large GPU runs at once.
constexpr std::int64_t kEnoughBlocks = 512;
/// The items that each thread must have before more threads, or more launches, are worth their
/// cost.
constexpr std::int64_t kItemsPerThread = 4;
constexpr std::int64_t kItemsPerShare = 8;
/// One thread adds no more items than this in turn, so that a long sum is a tree and does not
/// drift.
constexpr std::int64_t kLongestChain = 128;
constexpr std::int64_t kMostShares = 65535;

std::int64_t ceiling(std::int64_t size, std::int64_t step) { return (size + step - 1) / step; }

std::int64_t power_of_two(std::int64_t wanted, std::int64_t fewest, std::int64_t most) {
  return static_cast<std::int64_t>(
      std::bit_ceil(static_cast<std::uint64_t>(std::clamp(wanted, fewest, most))));
}

/// Enough for 16 bytes of the narrowest tensor that is contiguous, within reason.
std::int64_t width_of(const Fused& fused, const std::vector<DType>& tensors) {
  std::size_t narrowest = 16;
  const auto consider = [&](const Fused::Access& access) {
    if (access.index.strides.back() == 1)
      narrowest = std::min(narrowest, size_of(tensors[access.tensor]));
  };
  for (const Fused::Store& store : fused.stores) consider(store.access);
  for (const Fused::Term& term : fused.terms) {
    if (term.kind == Fused::Term::Kind::kDot) return 1;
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
  const bool has_rows = fused.has_rows();
  if (!has_rows || teams_along_x) width = width_of(fused, tensors);
  counts.back() = pieces_of(counts.back(), width);
  for (std::size_t axis = 0; axis < counts.size(); ++axis) {
    Size& total = fused.reduced[axis] ? row_items : rows;
    total = total * counts[axis];
  }
  reductions = std::ranges::count(fused.terms, Fused::Term::Kind::kReduce, &Fused::Term::kind);
  ends_in_reduction = std::ranges::count(sweeps.levels, sweeps.count) != 0;
  const std::optional<std::int64_t> items = row_items.constant();
  if (!has_rows || fused.rows_per_block != 0) {
    fixed_block = block_for(kEnoughBlocks, items.value());
    if (has_rows) rows_per_team = fused.rows_per_block;
    return;
  }
  if (items && rows.constant()) fixed_block = block_for(*rows.constant(), *items);
  can_split = !items || shares_for(rows.constant().value_or(1), *items) > 1 ||
              shares_for(rows.constant().value_or(kEnoughBlocks), *items) > 1;
}

CudaTiling::Block CudaTiling::block_for(std::int64_t row_count, std::int64_t items) const {
  if (fixed_block) return *fixed_block;
  const std::int64_t busy = ceiling(items, kItemsPerThread);
  if (teams_along_x) {
    const std::int64_t team =
        items <= kWarp
            ? power_of_two(items, 1, kWarp)
            : power_of_two(row_count < kEnoughBlocks ? items : busy, kWarp, kMostThreads);
    return {team, ceiling(kFewestThreads, team)};
  }
  const std::int64_t teams = power_of_two(row_count, 1, kWarp);
  const std::int64_t team = power_of_two(busy, 1, kMostThreads / teams);
  return {team, std::max(teams, kFewestThreads / team)};
}

std::int64_t CudaTiling::most_steps() const {
  // Teams are smallest where there are many rows.
  const std::int64_t items = row_items.constant().value();
  return ceiling(items, block_for(kEnoughBlocks, items).team);
}

std::int64_t CudaTiling::shares_for(std::int64_t row_count, std::int64_t items) const {
  const Block block = block_for(row_count, items);
  const std::int64_t blocks = std::max<std::int64_t>(ceiling(row_count, block.teams), 1);
  const std::int64_t to_fill =
      std::min(kEnoughBlocks / blocks, items / (block.team * kItemsPerShare));
  const std::int64_t for_accuracy =
      std::min(ceiling(items, block.team * kLongestChain), kMostShares);
  return std::max(to_fill < 4 ? 1 : to_fill, for_accuracy);
}

CudaLaunches CudaTiling::launches(const Extents& extents) const {
  const std::int64_t row_count = rows.evaluate(extents);
  const std::int64_t items = row_items.evaluate(extents);
  const Block block = block_for(row_count, items);
  const std::int64_t blocks = ceiling(row_count, block.teams * rows_per_team.evaluate(extents));
  if (blocks == 0) return {};
  if (blocks > INT32_MAX) refuse("a kernel would need ", blocks, " blocks. Use smaller tensors.");
  const std::int64_t shares = can_split ? shares_for(row_count, items) : 1;
  const auto grid = [&](std::int64_t depth) {
    const auto narrow = [](std::int64_t count) { return static_cast<std::uint32_t>(count); };
    return CudaGrid{{narrow(blocks), narrow(depth), 1},
                    {narrow(teams_along_x ? block.team : block.teams),
                     narrow(teams_along_x ? block.teams : block.team), 1}};
  };
  if (shares == 1) return {{grid(1)}};
  CudaLaunches split{std::vector(static_cast<std::size_t>(sweep_count), grid(shares)), shares,
                     static_cast<std::size_t>(reductions * row_count * shares) * sizeof(double)};
  if (ends_in_reduction) split.grids.push_back(grid(1));
  return split;
}

}  // namespace opbridge
