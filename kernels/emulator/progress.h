// Tells a block that is working from one that waits for something which will never come.
#pragma once

#include <array>
#include <cstdint>
#include <utility>

#include "kernels/emulator/fault.h"
#include "kernels/emulator/interrupt.h"

namespace opbridge::emulator {

/// Each method throws Fault if the launch should end.
class Progress {
 public:
  /// A thread has ended, or written something.
  void advance() {
    idle_steps_ = reads_ = 0;
    step(0);
  }

  void read(const void* address) {
    const void*& known = recent_[reinterpret_cast<std::uintptr_t>(address) / 4 % recent_.size()];
    if (std::exchange(known, address) != address) idle_steps_ = 0;
    ++reads_;
    step(1);
  }

  /// A thread that only reads may be waiting for another, so now and then it lets the others run.
  [[nodiscard]] bool should_yield() {
    if (reads_ < kReadsPerTurn) return false;
    reads_ = 0;
    return true;
  }

  /// A barrier takes about as long as this many reads.
  void meet() { step(16); }

 private:
  static constexpr std::uint64_t kReadsPerTurn = std::uint64_t{1} << 14;
  static constexpr std::uint64_t kMostIdleSteps = std::uint64_t{1} << 26;
  static constexpr std::uint64_t kStepsPerLook = std::uint64_t{1} << 18;

  void step(std::uint64_t idle) {
    idle_steps_ += idle;
    if (idle_steps_ > kMostIdleSteps) {
      stop("seems to loop for ever: for millions of steps, its block has only met at barriers and ",
           "read the same few places. Blocks run one at a time here, so none can wait for another");
    }
    if (++steps_ % kStepsPerLook == 0 && interrupt_.has_fired()) stop("is interrupted");
  }

  std::array<const void*, 256> recent_{};
  std::uint64_t steps_ = 0;
  std::uint64_t reads_ = 0;
  std::uint64_t idle_steps_ = 0;
  InterruptWatch interrupt_;
};

}  // namespace opbridge::emulator
