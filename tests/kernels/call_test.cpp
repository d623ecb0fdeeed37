#include "kernels/loader/call.h"

#include <gmock/gmock.h>

#include "kernels/loader/variants.h"
#include "tests/support/fake_host.h"

namespace opbridge {
namespace {

using ::testing::Each;
using testing::FakeHost;
using ::testing::HasSubstr;

class Call : public ::testing::Test {
 protected:
  bool run(KernelCall& call, bool should_fail) {
    std::int64_t size = std::ssize(seen);
    DLTensor tensor{.data = seen.data(), .ndim = 1, .shape = &size};
    OpbridgeValue values[] = {{.pointer = &tensor}, {.integer = should_fail ? 1 : 0}};
    int codes[] = {kOpbridgeTensor, kOpbridgeInt};
    return call.run(module->find("cuda_probeint64_1").value(), values, codes, 2);
  }

  std::shared_ptr<const Module> module = Module::open(OPBRIDGE_TEST_MODULES "/probe.so");
  std::vector<std::int64_t> seen = std::vector<std::int64_t>(12);
  FakeHost host;
};

TEST_F(Call, SelectsTheDeviceAndHandsOverItsStreamAndMemory) {
  {
    KernelCall call(host, {kDLCUDA, 2});
    ASSERT_TRUE(run(call, false));
    EXPECT_EQ(host.current_device, 2);
  }
  EXPECT_EQ(FakeHost::live_buffers, 0);
  EXPECT_EQ(seen[0], reinterpret_cast<std::int64_t>(&FakeHost::streams[2]));
  EXPECT_EQ(seen[1] % 64, 0);
  EXPECT_EQ(host.last_allocation_device.load().device_id, 2);
  EXPECT_EQ(host.current_device, 0);
  EXPECT_EQ(host.contexts, 1U << 2);
}

TEST_F(Call, RestoresEverythingAfterAFailureOnAWorker) {
  host.threads = 3;
  {
    KernelCall call(host, {kDLCUDA, 1});
    ASSERT_FALSE(run(call, true));
    EXPECT_EQ(call.take_error(), "asked to fail");
    EXPECT_TRUE(run(call, false));
  }
  EXPECT_EQ(host.current_device, 0);
  EXPECT_EQ(FakeHost::live_buffers, 0);
  EXPECT_EQ(KernelCall::current(), nullptr);
}

TEST_F(Call, CoversEachItemOnceAndLeavesDevicesAloneOnTheCpu) {
  host.threads = 4;
  host.current_device = 3;
  KernelCall call(host, kCpu);
  ASSERT_TRUE(run(call, false));
  EXPECT_EQ(seen[0], 0);
  EXPECT_EQ(host.current_device, 3);
  EXPECT_THAT(std::vector(seen.begin() + 2, seen.end()), Each(1));
}

TEST_F(Call, AVariantIsRememberedPerDeviceAndAMissListsTheOthers) {
  const Variants variants(module.get(), module->manifest()->ops.front());
  const Variant* found = variants.find({.leading_rank = 3, .cuda = true});

  ASSERT_NE(found, nullptr);
  EXPECT_EQ(found->leading_rank, 1);
  EXPECT_EQ(variants.find({.leading_rank = 3, .cuda = true}), found);
  EXPECT_EQ(variants.find({.leading_rank = 3}), nullptr);
  EXPECT_THAT(variants.explain_miss({.leading_rank = 3}), HasSubstr("CUDA seen: int64 rank 1"));
}

TEST_F(Call, TheSameBytesAreOneModule) {
  EXPECT_EQ(Module::open(OPBRIDGE_TEST_MODULES "/./probe.so"), module);
  EXPECT_FALSE(Module::open(OPBRIDGE_TEST_MODULES "/plain.so")->find("sulk")->takes_context);
}

}  // namespace
}  // namespace opbridge
