// The orders in which blocks, and the threads of each, take their turns.
#pragma once

#include <cstdint>
#include <numeric>

namespace opbridge::emulator {

/// Scattered, descending or ascending, as a kernel's count of launches goes round.
class Order {
 public:
  Order(std::uint64_t launches, std::uint64_t count) : count_(count) {
    if (launches % 3 == 2) return;
    constexpr double kGoldenSection = 0.618;
    step_ = launches % 3 == 0 ? static_cast<std::uint64_t>(count * kGoldenSection) : count - 1;
    while (std::gcd(step_, count) != 1) ++step_;
    next_ = step_ % count;
  }

  /// Any `count` calls in a row give each number below `count` once.
  std::uint64_t next() {
    const std::uint64_t given = next_;
    next_ += step_;
    if (next_ >= count_) next_ -= count_;
    return given;
  }

 private:
  std::uint64_t count_;
  std::uint64_t step_ = 1;
  std::uint64_t next_ = 0;
};

}  // namespace opbridge::emulator
