// Graphs over the CUDA kernels of tests/graph/modules/packed.c, on the stand-in for the driver.
#pragma once

#include <gmock/gmock.h>

#include <array>
#include <list>
#include <utility>

#include "graph/runtime/capture_pool.h"
#include "graph/tvm/blob.h"
#include "graph/tvm/tvm_program.h"
#include "tests/cuda/recording_driver.h"
#include "tests/support/fake_host.h"
#include "tests/support/refusal.h"
#include "tests/support/tvm_files.h"

namespace opbridge::testing {

struct alignas(kWidestAlignment) Four : std::array<float, 4> {};

/// As a caching allocator's private pool, it keeps the memory that is given back.
class FakePool final : public CapturePool {
 public:
  static inline thread_local FakePool* serving = nullptr;
  static inline std::atomic<int> count = 0;
  static inline bool is_tied = false;

  static CapturePool* open(int /*device*/, void* stream) { return new FakePool(stream); }

  void serve(const std::function<void()>& work) override {
    void* const previous = std::exchange(FakeHost::chosen_stream, stream_);
    const auto restore = [&](FakePool*) {
      FakeHost::chosen_stream = previous;
      serving = nullptr;
    };
    const std::unique_ptr<FakePool, decltype(restore)> guard(serving = this, restore);
    work();
  }

  void release_cached_memory() override { recording_driver().log.emplace_back("free the cache"); }

  [[nodiscard]] bool stays_tied_to_its_stream() const override { return is_tied; }

  ~FakePool() override { --count; }

  std::list<Buffer> memory;

 private:
  explicit FakePool(void* stream) : stream_(stream) { ++count; }

  void* stream_;
};

class PoolingHost final : public FakeHost {
 public:
  mutable std::atomic<int> pooled = 0;

  [[nodiscard]] Buffer allocate(std::size_t bytes, DLDevice device) const override {
    Buffer buffer = FakeHost::allocate(bytes, device);
    if (FakePool::serving == nullptr) return buffer;
    ++pooled;
    return {FakePool::serving->memory.emplace_back(std::move(buffer)).data};
  }
};

class OnRecordingDriver : public ::testing::Test {
 protected:
  static inline const GraphText::Type kOnGpu{.device = kDLCUDA};

  OnRecordingDriver() {
    driver = {.stream_names = {{&FakeHost::streams[0], "main"},
                               {&FakeHost::streams[1], "second GPU"},
                               {&FakeHost::streams[2], "third GPU"},
                               {&side_stream, "side"}},
              .current_gpu = [this] { return host.current_gpu(); }};
    driver.kernels["scale"] = [](void** arguments) {
      return
          [to = *static_cast<float**>(arguments[0]), from = *static_cast<float**>(arguments[1]),
           factor = *static_cast<float*>(arguments[2]), count = *static_cast<int*>(arguments[3])] {
            for (int at = 0; at < count; ++at) to[at] = from[at] * factor;
          };
    };
  }

  ~OnRecordingDriver() override {
    FakeHost::chosen_stream = nullptr;
    FakePool::is_tied = false;
    EXPECT_EQ(driver.live_graphs, 0);
    EXPECT_EQ(FakePool::count, 0);
    EXPECT_THAT(driver.log, ::testing::Not(::testing::Contains("unguarded destruction")));
  }

  /// The record of a module whose image is the test's name, so that each test loads its own.
  static std::string cuda_record() {
    const std::string types("\3\x40\1\0\3\x40\1\0\2\x20\1\0\0\x20\1\0", 16);
    const std::vector<std::string> tags{"blockIdx.x", "threadIdx.y", "tir.use_dyn_shared_memory"};
    return encoded("ptx", 1, "scale", "", 4) + types + encoded(tags, image());
  }

  static std::string image() {
    return ::testing::UnitTest::GetInstance()->current_test_info()->name();
  }

  [[nodiscard]] TvmProgram load(const std::vector<int>& heads,
                                const std::string& record = cuda_record()) const {
    BinaryReader reader(Source(record, "lib.so"));
    auto module = Module::open(LibraryImage::read(OPBRIDGE_TEST_MODULES "/packed.so"),
                               {read_cuda_code(reader)});
    return {{graph.json(heads), "default", {"w"}}, std::move(module), "net", host};
  }

  static std::vector<float> floats(const Buffer& buffer) {
    return {static_cast<float*>(buffer.data), static_cast<float*>(buffer.data) + 4};
  }

  static std::string launch(const char* stream) {
    return concat("launch scale on ", stream, ": 1x1x1 blocks of 1x64x1, 65536 shared bytes");
  }

  std::vector<std::string> take_log() { return std::exchange(driver.log, {}); }

  RecordingDriver& driver = recording_driver();
  PoolingHost host;
  GraphText graph;
  char side_stream = 0;
  Four input{{1, 2, 3, 4}};
};

}  // namespace opbridge::testing
