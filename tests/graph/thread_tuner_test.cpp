#include "graph/runtime/thread_tuner.h"

#include <gtest/gtest.h>

#include <array>

namespace opbridge {
namespace {

TEST(ThreadTuner, KeepsOneThreadOnlyWhereItWasQuicker) {
  using std::chrono::microseconds;
  constexpr std::array together{5, 20, 1000};
  constexpr std::array alone{1, 35, 1};
  ThreadTuner tuner(3);

  for (int run = 0; run < 2 * ThreadTuner::kTrials; ++run) {
    ASSERT_FALSE(tuner.is_settled());
    EXPECT_FALSE(tuner.runs_alone(2)) << "a long step is never slowed by a trial";
    const int disturbance = run % 3 == 0 ? 500 : 0;
    for (std::size_t step = 0; step < 3; ++step) {
      tuner.record(step,
                   microseconds((tuner.runs_alone(step) ? alone : together)[step] + disturbance));
    }
    tuner.finish_run();
  }

  EXPECT_TRUE(tuner.is_settled());
  EXPECT_TRUE(tuner.runs_alone(0));
  EXPECT_FALSE(tuner.runs_alone(1));
  EXPECT_FALSE(tuner.runs_alone(2));
}

}  // namespace
}  // namespace opbridge
