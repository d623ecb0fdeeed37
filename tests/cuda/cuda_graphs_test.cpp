#include "graph/runtime/cuda_graphs.h"

#include <thread>

#include "graph/runtime/capture_lane.h"
#include "tests/cuda/fixture.h"

namespace opbridge::testing {
namespace {

using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;

class CudaGraphsTest : public OnRecordingDriver {
 protected:
  /// (3 * x, 3 * w)
  CudaGraphsTest() {
    const int y = graph.call("cuda_triple", {graph.argument("x", kOnGpu)}, kOnGpu);
    const int z = graph.call("cuda_triple", {graph.argument("w", kOnGpu)}, kOnGpu);
    executor = load({y, z}).executor_for({});
  }

  std::array<Buffer, 2> run(const Four& x, const Four& w) {
    std::array<Buffer, 2> outputs;
    graphs.run(executor, std::array<const void*, 2>{&x, &w}, outputs);
    return outputs;
  }

  /// The first letter of each call to the driver.
  std::string calls(const Four& x, const Four& w) {
    take_log();
    const std::array<Buffer, 2> outputs = run(x, w);
    EXPECT_EQ(floats(outputs[0])[3], 3 * x[3]);
    EXPECT_EQ(floats(outputs[1])[3], 3 * w[3]);
    std::string letters;
    for (const std::string& line : take_log())
      letters += line.starts_with("load") ? "" : line.substr(0, 1);
    return letters;
  }

  void add_step(const char* name, OpbridgeKernel kernel) {
    Plan plan = executor->plan();
    plan.steps.push_back({name, Plan::PackedCall{{kernel}, {}}, {}});
    executor = std::make_shared<const Executor>(std::move(plan), host);
  }

  static constexpr const char* kPlain = "llll";
  /// A plain run, then begin, the launches, end and instantiate.
  static constexpr const char* kCapturing = "llllbllllei";
  /// Replay, copy each output, and mark the end.
  static constexpr const char* kReplay = "rccm";

  std::shared_ptr<const Executor> executor;
  CudaGraphs graphs{host, FakePool::open, 1};
  Four weight{{5, 6, 7, 8}};
};

TEST_F(CudaGraphsTest, WarmsUpCapturesOnItsOwnStreamAndReplaysOnTheCallers) {
  EXPECT_EQ(calls(input, weight), kPlain);
  run(input, weight);
  const std::string plain = launch("main");
  const std::string captured = launch("capture");
  EXPECT_THAT(take_log(),
              ElementsAre(plain, plain, plain, plain, "begin on capture", captured, captured,
                          captured, captured, "end on capture", "instantiate"));
  run(input, weight);
  EXPECT_THAT(take_log(),
              ElementsAre("replay on main", "copy 16 on main", "copy 16 on main", "mark on main"));
}

TEST_F(CudaGraphsTest, SeesNewValuesAndLeavesEarlierOutputsAlone) {
  for (int round = 0; round < 2; ++round) run(input, weight);
  const std::array<Buffer, 2> earlier = run(input, weight);
  input[3] = 10;
  weight[3] = 20;
  EXPECT_EQ(calls(input, weight), kReplay);
  EXPECT_THAT(floats(earlier[0]), ElementsAre(3, 6, 9, 12));
}

TEST_F(CudaGraphsTest, CopiesAnInputOnceItHasMoved) {
  for (int round = 0; round < 2; ++round) run(input, weight);
  const Four other{{0, 0, 0, 9}};
  EXPECT_EQ(calls(other, weight), kCapturing);
  EXPECT_EQ(calls(input, weight), "crccm");
  EXPECT_EQ(calls(other, weight), "crccm");
  EXPECT_THAT(input, ElementsAre(1, 2, 3, 4));
}

TEST_F(CudaGraphsTest, NeverCopiesAnInputThatIsWritten) {
  Plan plan = executor->plan();
  plan.storages[0].is_written = true;
  executor = std::make_shared<const Executor>(std::move(plan), host);
  for (int round = 0; round < 2; ++round) run(input, weight);
  const Four other{{0, 0, 0, 9}};
  EXPECT_EQ(calls(other, weight), kPlain);
  EXPECT_EQ(calls(other, weight), kCapturing);
  EXPECT_EQ(calls(input, weight), kReplay);
  EXPECT_EQ(calls(other, weight), kReplay);
}

TEST_F(CudaGraphsTest, KeepsACaptureForEachSetOfWeightsUpToALimit) {
  std::array<Four, CudaGraphs::kMostCaptures + 1> weights{};
  for (Four& each : weights) {
    each[3] = static_cast<float>(&each - weights.data());
    EXPECT_EQ(calls(input, each), kPlain);
    EXPECT_EQ(calls(input, each), kCapturing);
  }
  EXPECT_EQ(driver.live_graphs, CudaGraphs::kMostCaptures);
  EXPECT_EQ(calls(input, weights[1]), kReplay);
  EXPECT_EQ(calls(input, weights[0]), kPlain);
}

TEST_F(CudaGraphsTest, GivesEachThreadAndStreamItsOwnAnswer) {
  const auto work = [&](float fill, void* stream) {
    FakeHost::chosen_stream = stream;
    const Four x{{fill, fill, fill, fill}};
    for (int round = 0; round < 200; ++round) EXPECT_EQ(floats(run(x, weight)[0])[0], 3 * fill);
  };
  std::array threads{std::thread(work, 1.F, nullptr), std::thread(work, 2.F, nullptr),
                     std::thread(work, 3.F, &side_stream), std::thread(work, 4.F, &side_stream)};
  for (std::thread& thread : threads) thread.join();
  EXPECT_EQ(driver.live_graphs, 2);
  EXPECT_THAT(driver.log, Contains("replay on side"));
}

TEST_F(CudaGraphsTest, RunsPlainlyInsideAUsersCapture) {
  for (int round = 0; round < 3; ++round) run(input, weight);
  const std::unique_ptr<CapturePool> pool(FakePool::open(0, &FakeHost::streams[0]));
  cuda_driver().begin_capture(&FakeHost::streams[0], CudaDriver::kThreadLocalCapture);
  take_log();
  pool->serve([&] { run(input, weight); });
  EXPECT_THAT(take_log(), ::testing::Each(launch("main")));
  void* captured = nullptr;
  cuda_driver().end_capture(&FakeHost::streams[0], &captured);
  cuda_driver().destroy_graph(captured);
}

TEST_F(CudaGraphsTest, NamesANodeThatSpoilsTheCaptureAndRestoresTheStream) {
  add_step("waiter", [](OpbridgeValue*, int*, int, OpbridgeValue*, int*, void*) {
    cuda_driver().wait_for_stream.attempt(KernelCall::current()->stream);
    return 0;
  });
  run(input, weight);
  EXPECT_THAT(refusal([&] { return run(input, weight); }),
              HasSubstr("net: node 'waiter' cannot be captured in a CUDA graph"));
  EXPECT_EQ(driver.log.back(), "end on capture");
  EXPECT_THAT(driver.log, Not(Contains("instantiate")));
  EXPECT_EQ(FakeHost::chosen_stream, nullptr);
}

TEST_F(CudaGraphsTest, FreesTheCacheAndCapturesAgainAfterAFailure) {
  const std::array<Four, 2> weights{weight, weight};
  for (const auto& [failure, expected] : {std::pair{"launch scale on capture", "llllblefbllllei"},
                                          std::pair{"instantiate", "llllblllleifbllllei"}}) {
    const Four& own = weights[driver.live_graphs];
    run(input, own);
    driver.next_failure = failure;
    EXPECT_EQ(calls(input, own), expected);
    EXPECT_EQ(calls(input, own), kReplay);
  }
}

TEST_F(CudaGraphsTest, OutlastsAnotherThreadThatSpoilsOneCapture) {
  static int runs = 0;
  add_step("slow", [](OpbridgeValue*, int*, int, OpbridgeValue*, int*, void*) {
    const auto spoil = [](void* stream) { cuda_driver().wait_for_stream.attempt(stream); };
    if (++runs == 3) std::thread(spoil, KernelCall::current()->stream).join();
    return 0;
  });
  run(input, weight);
  EXPECT_EQ(calls(input, weight), "llllbllllefbllllei");
  EXPECT_EQ(calls(input, weight), kReplay);
}

TEST_F(CudaGraphsTest, TriesAgainAfterAWantOfMemoryButNotAfterAnotherErrorOfTheFramework) {
  struct FailsOnce final : BackendStep {
    void run(std::span<const DLTensor* const> /*operands*/,
             std::span<const DLTensor* const> /*results*/,
             std::span<Buffer> /*returned*/) const override {
      if (const char* cause = FakePool::serving ? std::exchange(next, nullptr) : nullptr) {
        throw std::logic_error(cause);
      }
    }
    mutable const char* next = "KeyboardInterrupt";
  };
  const auto step = std::make_shared<FailsOnce>();
  Plan plan = executor->plan();
  plan.steps.push_back({"python", Plan::BackendCall{step, {}}, {}});
  executor = std::make_shared<const Executor>(std::move(plan), host);
  run(input, weight);
  EXPECT_THAT(refusal([&] { return run(input, weight); }), HasSubstr("KeyboardInterrupt"));
  step->next = "CUDA out of memory.";
  EXPECT_EQ(calls(input, weight), "llllbllllefbllllei");
}

TEST_F(CudaGraphsTest, GivesAStreamToTheNextPoolOnlyIfTheLastHasLetGoOfIt) {
  const auto stream_of_a_new_pool = [&] {
    return CaptureLane::of({0, &side_stream}).pool_for(1, 0, FakePool::open)->capture_stream;
  };
  void* const first = stream_of_a_new_pool();
  FakePool::is_tied = true;
  EXPECT_EQ(stream_of_a_new_pool(), first);
  EXPECT_NE(stream_of_a_new_pool(), first);
}

TEST_F(CudaGraphsTest, KeepsACopyInThePoolAndAlignedAsThePlainRunsInputWas) {
  Plan plan = executor->plan();
  static std::vector<std::uintptr_t> addresses;
  const OpbridgeKernel note = [](OpbridgeValue* values, int*, int, OpbridgeValue*, int*, void*) {
    addresses.push_back(
        reinterpret_cast<std::uintptr_t>(static_cast<DLTensor*>(values[0].pointer)->data));
    return 0;
  };
  plan.alignment = 1;
  plan.steps.push_back({"note", Plan::PackedCall{{note}, {plan.arguments[0]}}, {}});
  executor = std::make_shared<const Executor>(std::move(plan), host);
  run(input, weight);
  const int live_before = FakeHost::live_buffers;
  {
    const std::array<Four, 2> other{};
    std::array<Buffer, 2> outputs;
    graphs.run(executor, std::array<const void*, 2>{&other[0][1], &weight}, outputs);
  }
  ASSERT_EQ(addresses.size(), 3);
  EXPECT_NE(addresses[2], addresses[1]);
  EXPECT_EQ(addresses[2] % 256, addresses[1] % 256);
  EXPECT_EQ(FakeHost::live_buffers - live_before, host.pooled);
  EXPECT_EQ(calls(input, weight), "crccm");
}

TEST_F(CudaGraphsTest, GivesALargerCaptureAPoolOfItsOwnWhichGoesWithIt) {
  const auto capture = [&](std::size_t megabytes) {
    Plan plan = executor->plan();
    plan.arena_bytes = megabytes << 20;
    executor = std::make_shared<const Executor>(std::move(plan), host);
    for (int round = 0; round < 3; ++round) run(input, weight);
  };
  for (const std::size_t megabytes : {1, 2, 10, 9, 3}) capture(megabytes);
  EXPECT_EQ(FakePool::count, 2);
  for (std::size_t more = 0; more < CudaGraphs::kMostCaptures + 2; ++more) capture(11 + more);
  EXPECT_EQ(FakePool::count, CudaGraphs::kMostCaptures);
  EXPECT_THAT(driver.log, Contains("hold back work on capture until the mark on main").Times(4));
}

TEST_F(CudaGraphsTest, NamesAnOpThatMustNotBeCaptured) {
  add_step("step", [](OpbridgeValue*, int*, int, OpbridgeValue*, int*, void*) {
    KernelCall& call = *KernelCall::current();
    refuse_if_capturing("adamw_step_", call.host(), call.device());
    return 0;
  });
  run(input, weight);
  EXPECT_THAT(refusal([&] { return run(input, weight); }),
              HasSubstr("adamw_step_: it cannot be captured in a CUDA graph"));
  EXPECT_EQ(FakePool::count, 0);
}

TEST_F(CudaGraphsTest, NamesANodeOnTheCpu) {
  executor = load({1, graph.call("__copy", {3}, {})}).executor_for({});
  EXPECT_THAT(refusal([&] { return run(input, weight); }),
              HasSubstr("node '__copy' cannot be captured"));
}

}  // namespace
}  // namespace opbridge::testing
