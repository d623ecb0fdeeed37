#include "kernels/emulator/races.h"

#include "kernels/base/error.h"

namespace opbridge::emulator {

bool Clock::follows(Stamp earlier, bool is_shared) const {
  if (earlier.time < block_) return is_shared || earlier.time < launch_;
  if (earlier.time < barrier_) return true;
  if (earlier.warp != thread_ / kWarpSize) return false;
  return earlier.lane == thread_ % kWarpSize || earlier.time < warps_[earlier.warp];
}

Stamp Clock::joined(Stamp earlier, bool is_atomic, bool is_shared) const {
  Stamp both = stamp(is_atomic);
  if (follows(earlier, is_shared)) return both;
  if (earlier.time < block_) return earlier;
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
  std::optional<Rival> rival;
  if (!(is_atomic && cell.write.is_atomic) && !clock.follows(cell.write, is_shared_)) {
    rival = {cell.write, cell.write.is_atomic ? "updates atomically" : "writes"};
  } else if ((access == Access::kWrite || access == Access::kAccumulate) &&
             !clock.follows(cell.read, is_shared_)) {
    rival = {cell.read, "reads"};
  }
  if (access == Access::kRead) cell.read = clock.joined(cell.read, false, is_shared_);
  if (access == Access::kWrite) cell.write = clock.stamp(false);
  if (access == Access::kAccumulate) cell.write = clock.joined(cell.write, true, is_shared_);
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
