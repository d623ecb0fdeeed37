#include "graph/runtime/executor.h"

#include <gmock/gmock.h>

#include <array>
#include <thread>

#include "tests/support/fake_host.h"
#include "tests/support/refusal.h"

namespace opbridge {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using testing::FakeHost;
using ::testing::HasSubstr;
using testing::refusal;
using Kind = Plan::Storage::Kind;

constexpr std::int64_t kCount = 4;

float* floats(const OpbridgeValue& value) {
  return static_cast<float*>(static_cast<DLTensor*>(value.pointer)->data);
}

std::vector<float> floats(const Buffer& buffer) {
  const auto* data = static_cast<const float*>(buffer.data);
  return {data, data + kCount};
}

/// (x, amount, y), through a workspace. Fails on a negative x[0].
int add(OpbridgeValue* arguments, int*, int, OpbridgeValue*, int*, void*) {
  if (floats(arguments[0])[0] < 0) {
    KernelCall::current()->report("x is negative");
    return -1;
  }
  auto* sums = static_cast<float*>(KernelCall::current()->workspace(kCount * sizeof(float)));
  for (int at = 0; at < kCount; ++at) {
    sums[at] = floats(arguments[0])[at] + static_cast<float>(arguments[1].real);
  }
  std::copy_n(sums, kCount, floats(arguments[2]));
  return 0;
}

/// Doubles its operand, and notes how many buffers were alive when it began.
class Doubling : public BackendStep {
 public:
  explicit Doubling(const Host& host) : host_(host) {}

  void run(std::span<const DLTensor* const> operands, std::span<const DLTensor* const> results,
           std::span<Buffer> returned) const override {
    live.push_back(FakeHost::live_buffers);
    void* data = results[0]->data;
    if (data == nullptr) data = (returned[0] = host_.allocate(kCount * sizeof(float), kCpu)).data;
    for (int at = 0; at < kCount; ++at) {
      static_cast<float*>(data)[at] =
          2 * static_cast<float*>(operands[0]->data)[at * operands[0]->strides[0]];
    }
    last_result = data;
  }

  mutable std::vector<int> live;
  mutable void* last_result = nullptr;

 private:
  const Host& host_;
};

class ExecutorTest : public ::testing::Test {
 protected:
  Plan::ValueId value(Kind kind) {
    Plan::Storage storage{kind, kCount * sizeof(float), plan.arena_bytes};
    if (kind == Kind::kArena) plan.arena_bytes += kAlignment;
    const Plan::ValueId id = plan.add({DType::kFloat32, {kCount}, {}, plan.add(storage)});
    if (kind == Kind::kArgument) plan.arguments.push_back(id);
    if (kind == Kind::kOutput) plan.outputs.push_back(id);
    return id;
  }

  Plan::ValueId plus(Plan::ValueId x, double amount, Kind kind) {
    const Plan::ValueId y = value(kind);
    plan.steps.push_back({concat("plus", amount), Plan::PackedCall{{add}, {x, amount, y}}, {y}});
    return y;
  }

  Plan::ValueId twice(Plan::ValueId x, Kind kind) {
    const Plan::ValueId y = value(kind);
    plan.steps.push_back({"twice", Plan::BackendCall{doubling, {x}}, {y}});
    return y;
  }

  static Buffer run(const Executor& executor, const float* x, StepObserver* observer = nullptr) {
    Buffer y;
    executor.run(std::array<const void*, 1>{x}, {&y, 1}, observer);
    return y;
  }

  FakeHost host;
  Plan plan{.name = "net"};
  std::shared_ptr<Doubling> doubling = std::make_shared<Doubling>(host);
  alignas(kWidestAlignment) std::array<float, 32> input{0, 1, 2, 3, 4, 5, 6, 7};
};

TEST_F(ExecutorTest, LeavesEarlierOutputsAloneAndAllocatesNothingElseWhenWarm) {
  plus(plus(value(Kind::kArgument), 1, Kind::kArena), 10, Kind::kOutput);
  const Executor executor(plan, host);

  const Buffer first = run(executor, input.data());
  host.allocations = 0;
  const Buffer second = run(executor, &input[16]);

  EXPECT_THAT(floats(first), ElementsAre(11, 12, 13, 14));
  EXPECT_THAT(floats(second), Each(11));
  EXPECT_EQ(host.allocations, 1);
}

TEST_F(ExecutorTest, GivesEachThreadItsOwnAnswer) {
  plus(plus(value(Kind::kArgument), 1, Kind::kArena), 10, Kind::kOutput);
  const Executor executor(plan, host);
  std::atomic<int> wrong = 0;

  const auto work = [&](float fill) {
    alignas(kAlignment) const std::array x{fill, fill, fill, fill};
    for (int round = 0; round < 2000; ++round) {
      if (floats(run(executor, x.data())) != std::vector<float>(kCount, fill + 11)) ++wrong;
    }
  };
  std::array threads{std::thread(work, 0.F), std::thread(work, 100.F), std::thread(work, 200.F),
                     std::thread(work, 300.F)};
  for (std::thread& thread : threads) thread.join();

  EXPECT_EQ(wrong, 0);
}

TEST_F(ExecutorTest, CopiesAnArgumentOnlyIfItIsMisaligned) {
  static const void* seen = nullptr;
  const OpbridgeKernel look = [](OpbridgeValue* arguments, int*, int, OpbridgeValue*, int*, void*) {
    seen = floats(arguments[0]);
    return 0;
  };
  const Plan::ValueId x = value(Kind::kArgument);
  plus(x, 0, Kind::kOutput);
  plan.steps.push_back({"look", Plan::PackedCall{{look}, {x}}, {}});
  plan.alignment = kWidestAlignment;
  const Executor executor(plan, host);

  run(executor, input.data());
  EXPECT_EQ(seen, input.data());
  const Buffer y = run(executor, &input[1]);
  EXPECT_THAT(floats(y), ElementsAre(1, 2, 3, 4));
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(seen) % kWidestAlignment, 0);
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(y.data) % kWidestAlignment, 0);
}

TEST_F(ExecutorTest, DescribesATensorInTheTermsOfEachKernelsAbi) {
  static std::vector<std::string> seen;
  seen.clear();
  const OpbridgeKernel look = [](OpbridgeValue* arguments, int* codes, int count, OpbridgeValue*,
                                 int*, void*) {
    const auto& x = *static_cast<DLTensor*>(arguments[0].pointer);
    seen.push_back(concat(+x.dtype.code, "/", +x.dtype.bits, " ", x.strides ? x.strides[0] : -1,
                          " ", arguments[1].integer, " ", join(std::span(codes, codes + count))));
    return 0;
  };
  const auto storage = plan.add({Kind::kConstant, 6, 0, input.data()});
  const Plan::ValueId x = plan.add({DType::kBool, {2, 3}, {}, storage});
  for (const bool takes_context : {true, false}) {
    plan.steps.push_back(
        {"look", Plan::PackedCall{{look, takes_context}, {x, std::int64_t{9}, nullptr}}, {}});
  }

  Executor(plan, host).run({}, {});

  EXPECT_THAT(seen, ElementsAre("6/8 3 9 7, 0, 4", "1/1 -1 9 7, 0, 4"));
}

TEST_F(ExecutorTest, ReadsAStridedViewOfAConstantInPlace) {
  value(Kind::kArgument);
  const auto storage = plan.add({Kind::kConstant, sizeof(input), 0, input.data()});
  twice(plan.add({DType::kFloat32, {kCount}, {2}, storage, sizeof(float)}), Kind::kOutput);

  EXPECT_THAT(floats(run(Executor(plan, host), input.data())), ElementsAre(2, 6, 10, 14));
}

TEST_F(ExecutorTest, ReleasesReturnedBuffersAfterTheirLastReaderAndHandsOverTheOutput) {
  Plan::ValueId y = value(Kind::kArgument);
  for (int step = 0; step < 4; ++step) y = twice(y, Kind::kReturned);
  plan.outputs = {y};
  const Executor executor(plan, host);
  run(executor, &input[16]);
  doubling->live.clear();

  const Buffer result = run(executor, input.data());

  EXPECT_THAT(floats(result), ElementsAre(0, 16, 32, 48));
  EXPECT_EQ(result.data, doubling->last_result);
  EXPECT_THAT(doubling->live, ElementsAre(0, 1, 1, 1));
}

TEST_F(ExecutorTest, NamesAFailedNodeAndRunsAgain) {
  plus(twice(value(Kind::kArgument), Kind::kReturned), 5, Kind::kOutput);
  const Executor executor(plan, host);
  input[16] = -1;

  EXPECT_EQ(refusal([&] { return run(executor, &input[16]); }),
            "net: node 'plus5' failed: x is negative");
  EXPECT_EQ(FakeHost::live_buffers, 0);
  EXPECT_THAT(floats(run(executor, input.data())), ElementsAre(5, 7, 9, 11));
}

TEST_F(ExecutorTest, SharesOneArenaBetweenThePlansOfAPool) {
  plus(plus(value(Kind::kArgument), 1, Kind::kArena), 10, Kind::kOutput);
  const auto arenas = std::make_shared<ArenaPool>();
  const Executor small(plan, host, arenas);
  plan.arena_bytes *= 100;
  const Executor large(plan, host, arenas);

  for (const Executor* executor : {&small, &large, &small}) {
    EXPECT_THAT(floats(run(*executor, input.data())), ElementsAre(11, 12, 13, 14));
    EXPECT_EQ(FakeHost::live_buffers, 2) << "one arena and one workspace";
  }
}

TEST_F(ExecutorTest, ShowsAnObserverEachStepsResults) {
  struct : StepObserver {
    void before(const Plan::Step& step) override { log.push_back(step.name); }
    void after(const Plan::Step&, std::span<const DLTensor> results) override {
      log.push_back(concat(static_cast<float*>(results[0].data)[results[0].strides[0]]));
    }
    std::vector<std::string> log;
  } observer;
  plus(twice(value(Kind::kArgument), Kind::kReturned), 5, Kind::kOutput);

  run(Executor(plan, host), input.data(), &observer);

  EXPECT_THAT(observer.log, ElementsAre("twice", "2", "plus5", "7"));
}

TEST_F(ExecutorTest, RefusesAnInvalidPlan) {
  const Plan::ValueId x = value(Kind::kArgument);
  const Plan::ValueId y = plus(plus(x, 1, Kind::kArena), 1, Kind::kOutput);
  const auto fault = [&](const auto& change) {
    Plan changed = plan;
    change(changed);
    return refusal([&] { check_plan(changed); });
  };

  EXPECT_THAT(fault([](Plan& p) { p.arena_bytes = 8; }), HasSubstr("outside the arena"));
  EXPECT_THAT(fault([](Plan& p) { p.values[1].offset = 4; }), HasSubstr("outside its storage"));
  EXPECT_THAT(fault([&](Plan& p) { p.outputs = {y, y}; }), HasSubstr("storage of its own"));
  EXPECT_THAT(fault([&](Plan& p) { p.steps[0].results = {x}; }), HasSubstr("read-only"));
  EXPECT_THAT(fault([](Plan& p) { p.storages[1].kind = Kind::kReturned; }),
              HasSubstr("no memory yet"));
}

}  // namespace
}  // namespace opbridge
