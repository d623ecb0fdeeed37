#include "kernels/emulator/races.h"

#include <algorithm>
#include <bit>

#include "kernels/base/error.h"

namespace opbridge::emulator {

bool Clock::follows(Stamp earlier, bool is_shared) const {
  if (earlier.time < block_) return is_shared || earlier.time < launch_;
  if (earlier.time < barrier_) return true;
  if (earlier.warp != thread_ / kWarpSize) return false;
  const Warp& warp = warps_[earlier.warp];
  if (earlier.lane == Stamp::kSeveral) return earlier.time < warp.some;
  const unsigned lane = thread_ % kWarpSize;
  return earlier.lane == lane || earlier.time < std::max(warp.all, warp.pairs[lane][earlier.lane]);
}

void Clock::pass_warp_barrier(unsigned warp, unsigned lanes) {
  auto& [all, some, pairs] = warps_[warp];
  some = ++now_;
  if (lanes == ~0U) {
    all = now_;
    return;
  }
  // Each lane that takes part also comes after whatever any of the others did.
  std::array<std::uint64_t, kWarpSize> known{};
  for (unsigned left = lanes; left != 0; left &= left - 1) {
    const auto& own = pairs[std::countr_zero(left)];
    std::ranges::transform(known, own, known.begin(), std::ranges::max);
    known[std::countr_zero(left)] = now_;
  }
  for (unsigned left = lanes; left != 0; left &= left - 1) pairs[std::countr_zero(left)] = known;
}

Stamp Clock::joined(Stamp earlier, bool is_atomic, bool is_shared) const {
  Stamp both = stamp(is_atomic);
  if (follows(earlier, is_shared)) return both;
  if (earlier.time < block_) return earlier;
  both.is_atomic |= earlier.is_atomic;
  both.lane = Stamp::kSeveral;
  if (earlier.warp != both.warp) both.warp = Stamp::kSeveral;
  return both;
}

std::string Clock::explain(Stamp rival, const char* deed) const {
  if (rival.time < block_) {
    return concat("another block ", deed, ". Blocks run in no order: use an atomic operation, ",
                  "or a second launch");
  }
  const std::string who =
      rival.lane == Stamp::kSeveral
          ? "another thread"
          : concat("thread number ", rival.warp * kWarpSize + rival.lane, " of the block");
  return concat(who, " ", deed, " with no barrier in between. Add __syncthreads()",
                rival.warp == thread_ / kWarpSize ? " or __syncwarp()" : "",
                ", or use an atomic operation");
}

void History::narrow_cells() {
  --shift_;
  if (cells_.empty()) return;
  std::vector<Cell> halves((bytes_ >> shift_) + 1);
  for (std::size_t at = 0; at < halves.size(); ++at) halves[at] = cells_[at / 2];
  cells_ = std::move(halves);
}

std::optional<Rival> History::add(const Clock& clock, Access access, Cell& cell) const {
  const bool is_atomic = access == Access::kAccumulate || access == Access::kExchange;
  const bool is_like_a_read = access == Access::kRead || access == Access::kExchange;
  std::optional<Rival> rival;
  const auto consider = [&](Stamp earlier, const char* deed) {
    if ((is_atomic && earlier.is_atomic) || clock.follows(earlier, is_shared_)) return;
    if (earlier.is_atomic || !rival)
      rival = {earlier, earlier.is_atomic ? "updates atomically" : deed};
  };
  consider(cell.write, "writes");
  consider(cell.accumulation, "");
  if (!is_like_a_read) consider(cell.read, "reads");

  Stamp& own = is_like_a_read ? cell.read : is_atomic ? cell.accumulation : cell.write;
  own = access == Access::kWrite ? clock.stamp(false) : clock.joined(own, is_atomic, is_shared_);
  return rival;
}

std::optional<Rival> History::add(const Clock& clock, Access access, std::size_t offset,
                                  std::size_t bytes) {
  while (((offset | bytes) & ((std::size_t{1} << shift_) - 1)) != 0) narrow_cells();
  if (cells_.empty()) cells_.resize((bytes_ >> shift_) + 1);
  std::optional<Rival> first;
  for (std::size_t at = offset >> shift_; at < (offset + bytes) >> shift_; ++at) {
    const std::optional<Rival> rival = add(clock, access, cells_[at]);
    if (!first) first = rival;
  }
  return first;
}

}  // namespace opbridge::emulator
