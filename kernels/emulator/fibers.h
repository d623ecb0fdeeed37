// Stacks for a block's threads, which take turns on the thread that launched them.
#pragma once

#include <opbridge/emulator/runtime.h>

#include <array>
#include <atomic>
#include <csetjmp>
#include <cstddef>
#include <cstdint>

namespace opbridge::emulator {

/// Only one thread of the process may use it at a time, except for `holds`.
class Fibers {
 public:
  /// The local memory that a device gives a thread, and as much again for the emulator's own calls.
  static constexpr std::size_t kLocalBytes = std::size_t{512} << 10;

  /// Runs `body` on a stack, until it suspends. It must not return. What was there is forgotten.
  void start(unsigned fiber, void (*body)());
  void resume(unsigned fiber);
  /// Goes back to whoever started or resumed this fiber.
  void suspend();

  /// Whether `address` is in any fiber's stack.
  [[nodiscard]] bool holds(const void* address) const {
    return reinterpret_cast<std::uintptr_t>(address) - base_.load(std::memory_order_relaxed) <
           kAllBytes;
  }
  /// Whether it is in the local memory of the one that is running.
  [[nodiscard]] bool is_local(const void* address) const {
    return top_ - reinterpret_cast<std::uintptr_t>(address) < kLocalBytes;
  }

 private:
  /// Not a power of two, or the tops of all stacks would compete for a few lines of the cache.
  static constexpr std::size_t kStackBytes = 2 * kLocalBytes + 4096 + 64;
  /// Below the first stack, for a frame that is far too large to land in.
  static constexpr std::size_t kSlackBytes = std::size_t{1} << 30;
  static constexpr std::size_t kAllBytes = kSlackBytes + kMostThreads * kStackBytes;
  static constexpr std::uintptr_t kNowhere = std::uintptr_t{1} << 63;

  struct Fiber {
    bool exists = false;
    std::jmp_buf entry;
    std::jmp_buf paused;
  };

  void select(unsigned fiber);
  void create();
  void enter(std::jmp_buf& target);
  [[noreturn]] static void wait_at_entry();

  std::atomic<std::uintptr_t> base_ = kNowhere;
  std::uintptr_t top_ = 0;
  Fiber* running_ = nullptr;
  void (*body_)() = nullptr;
  std::jmp_buf scheduler_{};
  std::array<Fiber, kMostThreads> fibers_{};
};

extern Fibers fibers;

}  // namespace opbridge::emulator
