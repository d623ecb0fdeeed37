// TVM's CUDA modules, and plain runs on a device.
#include <thread>

#include "kernels/loader/cuda_driver.h"
#include "tests/cuda/fixture.h"
#include "tests/support/fake_framework.h"

namespace opbridge::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

class TvmCuda : public OnRecordingDriver {
 protected:
  static std::vector<float> run(const Program& program, const float* x, int gpu = 0) {
    const DLTensor argument{.device = {kDLCUDA, gpu}};
    Buffer y;
    program.executor_for({&argument, 1})->run(std::array<const void*, 1>{x}, {&y, 1});
    return floats(y);
  }

  TvmProgram tripling(const GraphText::Type& type = kOnGpu) {
    return load({graph.call("cuda_triple", {graph.argument("x", type)}, type)});
  }

  TvmProgram mixed() {
    int value = graph.call("parallel_double", {graph.argument("x", {})}, {});
    value = graph.call("cuda_triple", {graph.call("__copy", {value}, kOnGpu)}, kOnGpu);
    return load({graph.call("sort_rows", {graph.call("__copy", {value}, {})}, {})});
  }
};

TEST_F(TvmCuda, LoadsOnceAndLaunchesOnTheCurrentStream) {
  const TvmProgram program = tripling();
  EXPECT_THAT(take_log(), ElementsAre());

  EXPECT_THAT(run(program, input.data()), ElementsAre(3, 6, 9, 12));
  EXPECT_THAT(take_log(),
              ElementsAre("load " + image() + " on GPU 0", launch("main"), launch("main")));

  FakeHost::chosen_stream = &side_stream;
  run(program, input.data());
  EXPECT_THAT(take_log(), ElementsAre(launch("side"), launch("side")));
  EXPECT_EQ(FakeHost::live_buffers, 0) << "no memory passes from one stream to another";
}

TEST_F(TvmCuda, FollowsItsArgumentsToAnotherGpuAndComesBackEvenAfterAnError) {
  const TvmProgram program = tripling();
  run(program, input.data());
  take_log();

  EXPECT_THAT(run(program, input.data(), 1), ElementsAre(3, 6, 9, 12));
  EXPECT_THAT(take_log(), ElementsAre("load " + image() + " on GPU 1", launch("second GPU"),
                                      launch("second GPU")));
  EXPECT_EQ(host.last_allocation_device.load().device_id, 1);

  driver.next_failure = "launch";
  EXPECT_THAT(refusal([&] { return run(program, input.data(), 1); }),
              HasSubstr("node 'cuda_triple' failed: scale: cuLaunchKernel failed: the stand-in"));
  EXPECT_EQ(host.current_device, 0);
  EXPECT_EQ(FakeHost::live_buffers, 0);
}

TEST_F(TvmCuda, GivesANewThreadAContext) {
  const TvmProgram program = tripling();
  std::thread([&] { EXPECT_THAT(run(program, input.data()), ElementsAre(3, 6, 9, 12)); }).join();
}

TEST_F(TvmCuda, NamesTheGpuThatCodeDoesNotSuitAndTriesAgain) {
  const TvmProgram program = tripling();
  driver.next_failure = "load";
  EXPECT_THAT(refusal([&] { return run(program, input.data()); }), HasSubstr("which is sm_86"));
  EXPECT_THAT(run(program, input.data()), ElementsAre(3, 6, 9, 12));
}

TEST_F(TvmCuda, TakesAGraphWithoutDevicesToBeOnTheGpu) {
  EXPECT_EQ(tripling({.device = 0}).interface().device.device_type, kDLCUDA);
}

TEST_F(TvmCuda, CopiesAMisalignedArgumentOnTheStream) {
  alignas(kWidestAlignment) const std::array<float, 5> padded{0, 1, 2, 3, 4};
  EXPECT_THAT(run(tripling(), &padded[1]), ElementsAre(3, 6, 9, 12));
  EXPECT_EQ(take_log().at(0), "copy 16 on main");
}

TEST_F(TvmCuda, WaitsForCopiesBetweenTheCpuAndTheGpu) {
  const TvmProgram program = mixed();
  const Four x{{4, 1, 3, 2}};
  EXPECT_THAT(run(program, x.data()), ElementsAre(6, 12, 18, 24));
  EXPECT_THAT(take_log(),
              ElementsAre("copy 16 on main", "wait on main", HasSubstr("load"), launch("main"),
                          launch("main"), "copy 16 on main", "wait on main"));
  EXPECT_TRUE(program.interface().arguments[0].on_cpu);
  EXPECT_TRUE(program.interface().outputs[0].on_cpu);
  EXPECT_EQ(host.last_allocation_device.load().device_type, kDLCPU);
}

TEST_F(TvmCuda, RefusesToLeaveCpuNodesOutOfAUsersCapture) {
  const TvmProgram program = mixed();
  const CudaStream stream(0, &FakeHost::streams[0]);
  cuda_driver().begin_capture(stream.handle(), CudaDriver::kThreadLocalCapture);
  EXPECT_THAT(refusal([&] { return run(program, input.data()); }),
              HasSubstr("node 'parallel_double' uses memory on the CPU"));
  void* captured = nullptr;
  cuda_driver().end_capture(stream.handle(), &captured);
  cuda_driver().destroy_graph(captured);
}

TEST_F(TvmCuda, KeepsAGlobalBarrierToOneStream) {
  const int x = graph.argument("x", kOnGpu);
  graph.call("cuda_prepare_barrier", {x}, kOnGpu);
  const TvmProgram program = load({x});
  run(program, input.data());
  EXPECT_THAT(take_log(), ElementsAre(HasSubstr("load"), "find __tvm_global_barrier_state",
                                      "fill 1 with 0 on main", "copy 16 on main"));
  FakeHost::chosen_stream = &side_stream;
  EXPECT_THAT(refusal([&] { return run(program, input.data()); }), HasSubstr("on one stream"));
}

TEST_F(TvmCuda, KeepsDeviceCodeApartAndInBundles) {
  const TvmProgram first = tripling();
  const TvmProgram second = load({1}, replaced(cuda_record(), encoded(image()), encoded("other")));
  BundleWriter writer(TvmProgram::kKind);
  second.write(writer);
  const std::string bytes = writer.bytes();

  const testing::FakeFramework framework(host);
  run(*TvmProgram::read(Bundle(Source(bytes, "net.opb")), framework), input.data());

  EXPECT_EQ(take_log().at(0), "load other on GPU 0");
}

TEST_F(TvmCuda, RefusesWhatItCouldNotLaunch) {
  const int x = graph.argument("x", kOnGpu);
  const auto fault = [&](const std::string& from, const std::string& to) {
    return refusal([&] { return load({x}, replaced(cuda_record(), from, to)); });
  };
  EXPECT_THAT(fault("ptx", "cuu"), HasSubstr("in the format 'cuu'"));
  EXPECT_THAT(fault("threadIdx.y", "threadIdx.w"), HasSubstr("launch parameter threadIdx.w"));
  EXPECT_THAT(fault("\2\x20", "\2\x10"), HasSubstr("a scalar of code 2 and 16 bits"));
  EXPECT_THAT(refusal([&] { return load({graph.call("add_one", {x}, {})}); }),
              HasSubstr("has tensors on two devices"));
  EXPECT_THAT(refusal([&] { return load({graph.call("add_one", {x}, {.pool = 0})}); }),
              HasSubstr("storage id of a value on another device"));
}

}  // namespace
}  // namespace opbridge::testing
