// Finds the steps that are quicker on one thread.
//
// TVM's kernels ask for every thread however little they have to do, and waking the threads can
// take ten times as long as the work. Their results do not depend on how many there are.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <vector>

namespace opbridge {

/// Times a few runs with all threads, then a few with the short steps on one, and then is settled.
/// For one run at a time.
class ThreadTuner {
 public:
  using Duration = std::chrono::steady_clock::duration;

  static constexpr int kTrials = 4;
  /// A step that takes longer never tries one thread.
  static constexpr Duration kShort = std::chrono::microseconds(50);

  explicit ThreadTuner(std::size_t steps) : alone_(steps), best_(steps) {}

  [[nodiscard]] bool is_settled() const { return best_.empty(); }
  [[nodiscard]] bool runs_alone(std::size_t step) const { return alone_[step] != 0; }

  /// Both are for runs that began before it was settled.
  void record(std::size_t step, Duration time) {
    Duration& best = runs_alone(step) ? best_[step].alone : best_[step].together;
    best = std::min(best, time);
  }

  void finish_run() {
    if (++runs_ % kTrials != 0) return;
    const bool last = runs_ != kTrials;
    for (std::size_t step = 0; step < best_.size(); ++step) {
      const auto& [together, alone] = best_[step];
      alone_[step] = static_cast<char>(last ? alone < together : together < kShort);
    }
    if (last) best_ = std::vector<Best>();
  }

 private:
  struct Best {
    Duration together = Duration::max();
    Duration alone = Duration::max();
  };

  std::vector<char> alone_;
  std::vector<Best> best_;
  int runs_ = 0;
};

}  // namespace opbridge
