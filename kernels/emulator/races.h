// Finds two threads that use one place, with nothing to say which of them comes first.
//
// Time moves on at each launch, block and barrier. Every place remembers who last wrote it and who
// has read it since, and when. A new access races with one that no barrier has come after:
//
//     s[t] = x[t];  y[t] = s[t + 1];                      thread 1 writes what thread 0 has read
//     s[t] = x[t];  __syncthreads();  y[t] = s[t + 1];    the write is older than the barrier
//
// So a race is found whichever thread happens to run first, and even if the result is right.
#pragma once

#include <opbridge/emulator/runtime.h>

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace opbridge::emulator {

enum class Access { kRead, kWrite, kAccumulate, kExchange };

/// Who made an access, and when.
struct Stamp {
  /// As a warp or a lane: more than one.
  static constexpr unsigned kSeveral = 63;

  std::uint64_t time : 51 = 0;
  std::uint64_t is_atomic : 1 = 0;
  std::uint64_t warp : 6 = 0;
  std::uint64_t lane : 6 = 0;
};

class Clock {
 public:
  void start_launch() { launch_ = ++now_; }
  void start_block() { block_ = barrier_ = ++now_; }
  void pass_barrier() { barrier_ = ++now_; }
  /// `lanes` has a bit for each that takes part.
  void pass_warp_barrier(unsigned warp, unsigned lanes);
  void switch_to(unsigned thread) { thread_ = thread; }

  [[nodiscard]] std::uint64_t launch() const { return launch_; }
  [[nodiscard]] std::uint64_t block() const { return block_; }
  [[nodiscard]] Stamp stamp(bool is_atomic) const {
    return {now_, is_atomic, thread_ / kWarpSize, thread_ % kWarpSize};
  }

  /// Whether `earlier` is sure to come before what the running thread does now.
  [[nodiscard]] bool follows(Stamp earlier, bool is_shared) const;
  /// Stands for both `earlier` and the running thread.
  [[nodiscard]] Stamp joined(Stamp earlier, bool is_atomic, bool is_shared) const;
  /// Says whose the stamp is, and what would have kept it apart from the running thread.
  [[nodiscard]] std::string explain(Stamp rival, const char* deed) const;

 private:
  struct Warp {
    /// When all its lanes last met, and when any did.
    std::uint64_t all = 0;
    std::uint64_t some = 0;
    /// The lane of the first index comes after whatever that of the second did before this time.
    std::array<std::array<std::uint64_t, kWarpSize>, kWarpSize> pairs{};
  };

  std::uint64_t now_ = 0;
  std::uint64_t launch_ = 0;
  std::uint64_t block_ = 0;
  std::uint64_t barrier_ = 0;
  std::array<Warp, kMostThreads / kWarpSize> warps_{};
  unsigned thread_ = 0;
};

struct Rival {
  Stamp stamp;
  const char* deed;
};

/// The accesses to one region of memory.
class History {
 public:
  History(std::size_t bytes, bool is_shared) : bytes_(bytes), is_shared_(is_shared) {}

  /// Gives an earlier access that races with this one, if there is any.
  std::optional<Rival> add(const Clock& clock, Access access, std::size_t offset,
                           std::size_t bytes);

 private:
  struct Cell {
    Stamp write;
    Stamp accumulation;
    /// Or an exchange, which likewise races with a write and not with a read.
    Stamp read;
  };

  void narrow_cells();
  std::optional<Rival> add(const Clock& clock, Access access, Cell& cell) const;

  std::size_t bytes_;
  bool is_shared_;
  /// A cell covers 2 to this power of bytes: as many as every access so far has covered.
  unsigned shift_ = 4;
  std::vector<Cell> cells_;
};

}  // namespace opbridge::emulator
