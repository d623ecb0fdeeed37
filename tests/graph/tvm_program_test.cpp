// TVM's graphs, run on the kernels of modules/packed.c with TVM's host services.
#include "graph/tvm/tvm_program.h"

#include <gmock/gmock.h>

#include <cmath>
#include <cstring>
#include <thread>

#include "tests/support/fake_host.h"
#include "tests/support/refusal.h"
#include "tests/support/tvm_files.h"

namespace opbridge {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using testing::refusal;
using Floats = std::vector<float>;

/// The parameter names the module: one reaches the host by variables, the other by plain names.
class TvmProgramTest : public ::testing::TestWithParam<const char*> {
 protected:
  TvmProgramTest() { host.threads = 3; }

  [[nodiscard]] TvmProgram load(const std::vector<int>& heads) const {
    return {{graph.json(heads), "default", {"w"}},
            Module::open(concat(OPBRIDGE_TEST_MODULES "/", GetParam(), ".so")),
            "net",
            host};
  }

  /// Every argument is `input`.
  static std::vector<Floats> run(const TvmProgram& program, const Floats& input) {
    const std::shared_ptr<const Executor> executor = program.executor_for({});
    const Plan& plan = executor->plan();
    std::vector<Buffer> buffers(plan.outputs.size());
    executor->run(std::vector<const void*>(plan.arguments.size(), input.data()), buffers);
    std::vector<Floats> outputs;
    for (const Plan::ValueId id : plan.outputs) {
      const auto* data = static_cast<const float*>(buffers[outputs.size()].data);
      const std::size_t count = spanned_bytes(plan[id]) / sizeof(float);
      outputs.emplace_back(data, data + count);
    }
    return outputs;
  }

  Floats result(int head, const Floats& input = {1, 2, 3, 4}) {
    return run(load({head}), input).at(0);
  }

  std::string fault(int head, const Floats& input = {1, 2, 3, 4}) {
    return refusal([&] { return result(head, input); });
  }

  testing::FakeHost host;
  testing::GraphText graph;
  const int x = graph.argument("x", {});
};

TEST_P(TvmProgramTest, SharesPoolsAndKeepsAViewAlive) {
  const int view = graph.call("__nop", {graph.call("add_one", {x}, {.pool = 1})}, {"2, 2", 1});
  int value = x;
  for (const int pool : {10, 11, 10}) value = graph.call("add_one", {value}, {.pool = pool});
  const TvmProgram program = load({graph.call("multiply", {view, value}, {.pool = 11})});

  EXPECT_THAT(run(program, {1, 2, 3, 4}), ElementsAre(ElementsAre(8, 15, 24, 35)));
  EXPECT_EQ(program.executor_for({})->plan().arena_bytes,
            3 * program.executor_for({})->plan().alignment);
}

TEST_P(TvmProgramTest, CopiesAndFlattens) {
  const int copy = graph.call("__copy", {x}, {"2, 2"});
  EXPECT_THAT(result(graph.call("flat_multiply", {copy, copy}, {"2, 2"}, R"(,"flatten_data":"1")")),
              ElementsAre(1, 4, 9, 16));
}

TEST_P(TvmProgramTest, NeverWritesToAnInputWhosePoolIsReused) {
  const Floats input{1, 2, 3, 4};
  const int assigned = graph.call("add_one", {x}, {.pool = 0});
  EXPECT_THAT(result(graph.call("multiply", {x, assigned}, {}), input), ElementsAre(4, 9, 16, 25));
  EXPECT_THAT(input, ElementsAre(1, 2, 3, 4));
}

TEST_P(TvmProgramTest, TakesLinkedWeightsFromTheLibrary) {
  const int product = graph.call("multiply", {graph.argument("p", {"2", 77}), x}, {"2"});
  EXPECT_EQ(load({product}).interface().arguments.size(), 1);
  EXPECT_THAT(result(product), ElementsAre(5, 12));
}

TEST_P(TvmProgramTest, RunsParallelKernelsFromSeveralThreadsAndReportsAWorkersError) {
  const TvmProgram program = load({graph.call("parallel_double", {x}, {})});
  const auto work = [&](float fill) {
    for (int round = 0; round < 50; ++round) {
      EXPECT_THAT(run(program, {fill, 1, 2, fill}).at(0), ElementsAre(2 * fill, 2, 4, 2 * fill));
      EXPECT_EQ(refusal([&] { return run(program, {1, 1, -1, 1}); }),
                "net: node 'parallel_double' failed: x is negative");
    }
  };
  const std::array threads{std::jthread(work, 10.F), std::jthread(work, 20.F)};
}

TEST_P(TvmProgramTest, SortsForItsKernelsAndNamesAFunctionThatItLacks) {
  EXPECT_THAT(result(graph.call("sort_rows", {x}, {}), {3, NAN, -INFINITY, 0}),
              ElementsAre(-INFINITY, 0, 3, ::testing::IsNan()));
  EXPECT_THAT(fault(graph.call("use_blas", {x}, {})), HasSubstr("'tvm.contrib.cblas.matmul'"));
}

TEST_P(TvmProgramTest, RefusesWhatCouldOnlyGiveAWrongAnswer) {
  const testing::GraphText start = graph;
  const auto expect = [&](int head, const char* message) {
    EXPECT_THAT(fault(head), HasSubstr(message));
    graph = start;
  };
  const int first = graph.call("add_one", {x}, {.pool = 5});
  expect(graph.call("multiply", {first, graph.call("add_one", {x}, {.pool = 5})}, {}),
         "which has the same storage id (5), has overwritten it");
  expect(graph.call("add_one", {graph.argument("w", {})}, {.pool = 1}), "assigns to the weight");
  expect(graph.argument("y", {.pool = 0}), "arguments with the same storage id");
  expect(graph.call("__nop", {x}, {}), "nothing would write it");
  expect(graph.call("__nop", {x}, {"5", 0}), "has 20 bytes, but is a view of 16");
  expect(graph.call("__copy", {x}, {"5"}), "not from one tensor to another of its size");
  expect(graph.call("absent", {x}, {}), "calls 'absent', which");
  expect(graph.call("add_one", {x}, {.dtype = "int4"}), "has dtype int4");
  expect(graph.call("add_one", {x}, {.device = kDLOpenCL}), "device type 4");
}

INSTANTIATE_TEST_SUITE_P(, TvmProgramTest, ::testing::Values("packed", "packed_system"));

class TvmPlainNamesTest : public TvmProgramTest {};

TEST_P(TvmPlainNamesTest, HoldsTasksAtABarrierEvenIfOneFails) {
  const int doubled = graph.call("add_one", {x}, {});
  const int mirrored = graph.call("mirror_on_3", {x, doubled}, {});
  EXPECT_THAT(result(mirrored), ElementsAre(8, 6, 4, 2));
  EXPECT_THAT(fault(mirrored, {1, -1, 1, 1}), HasSubstr("x is negative"));
  host.threads = 2;
  EXPECT_THAT(fault(mirrored), HasSubstr("needs 3 threads at once"));
}

TEST_P(TvmPlainNamesTest, RunsABarrierOnAnyNumberOfThreads) {
  const int mirrored = graph.call("mirror", {x, graph.call("add_one", {x}, {})}, {});
  for (host.threads = 1; host.threads < 6; ++host.threads) {
    EXPECT_THAT(result(mirrored), ElementsAre(8, 6, 4, 2));
  }
}

TEST_P(TvmPlainNamesTest, ConvertsHalves) {
  EXPECT_THAT(result(graph.call("through_half", {x}, {}), {2049, 2051, 1e6, 0x1p-24}),
              ElementsAre(2048, 2052, INFINITY, 0x1p-24));
}

INSTANTIATE_TEST_SUITE_P(, TvmPlainNamesTest, ::testing::Values("packed_system"));

}  // namespace
}  // namespace opbridge
