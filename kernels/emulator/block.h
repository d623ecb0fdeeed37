// Runs the threads of one block after another. A thread runs until it must wait for others.
#pragma once

#include <opbridge/emulator/runtime.h>

#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "kernels/emulator/memory.h"
#include "kernels/emulator/progress.h"

namespace opbridge::emulator {

class Block {
 public:
  /// Every block of the launch has `size` threads. One exists at a time.
  Block(const Launch& launch, dim3 size, dim3 grid, Memory& memory, Clock& clock);
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  ~Block();

  /// Throws Fault, which names the block or the thread.
  void run(uint3 index);

  /// The rest are for the thread that is running.
  [[nodiscard]] static Block& current() { return *current_; }

  /// Ends the launch if `work` throws. No exception can cross the compiler's calls to its hooks.
  template <class Work>
  auto guarded(const Work& work) {
    try {
      return work();
    } catch (const std::exception& error) {
      note(error);
    }
    abandon();
  }

  void access(Access access, const void* address, std::size_t bytes);
  unsigned meet_block(bool vote, Place place);
  void meet_warp(const char* function, unsigned mask, std::uint64_t value, Place place,
                 Lanes& lanes);
  void fence();

 private:
  struct Thread {
    enum class State { kNew, kReady, kAtBarrier, kAtWarpBarrier, kDone };

    uint3 index;
    State state = State::kNew;
    unsigned fiber = 0;
    /// What it waits at.
    Place place{};
    const char* function = nullptr;
    unsigned mask = 0;
    std::uint64_t value = 0;
    Lanes* lanes = nullptr;
  };

  struct Warp {
    /// A bit for each lane.
    unsigned alive = 0;
    unsigned waiting = 0;
  };

  void reset();
  void take_turn(unsigned thread);
  void pass_barrier();
  void pass_warp_barrier(unsigned thread);
  [[noreturn]] void refuse_deadlock(const Thread& waiter) const;

  [[noreturn]] static void run_thread();
  void finish_thread();
  void wait(Thread::State state);
  [[nodiscard]] bool is_unwatched(const void* address, std::size_t bytes) const;
  void note(const std::exception& error);
  [[noreturn]] static void abandon();

  static inline Block* current_ = nullptr;

  const Launch& launch_;
  Memory& memory_;
  Clock& clock_;
  std::vector<Thread> threads_;
  std::vector<Warp> warps_;
  std::vector<unsigned> order_;
  /// The last one runs next.
  std::deque<unsigned> ready_;
  std::vector<unsigned> idle_fibers_;
  unsigned running_ = 0;
  unsigned votes_ = 0;
  unsigned last_votes_ = 0;
  Progress progress_;
  std::optional<std::string> fault_;
};

}  // namespace opbridge::emulator
