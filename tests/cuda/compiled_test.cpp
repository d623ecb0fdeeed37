// Compiled graphs on a device, with kernels that NVRTC builds.
#include <unistd.h>

#include <cstdlib>

#include "graph/codegen/cuda/nvrtc.h"
#include "graph/compiler/compiled_program.h"
#include "kernels/base/file.h"
#include "tests/cuda/fixture.h"

namespace opbridge::testing {
namespace {

namespace fs = std::filesystem;
using ::testing::ElementsAre;
using ::testing::EndsWith;
using ::testing::StartsWith;

/// sum(x * c), for an x of any length and a constant c.
constexpr const char* kScaledSum = R"({
  "version": 1, "name": "net", "device": "cuda", "default_float": "float32", "skipped": [],
  "values": [{"dtype": "float32", "shape": [["extent", 0, 0]], "strides": [1]},
             {"dtype": "float32", "shape": [], "strides": [], "constant": 0},
             {"dtype": "float32", "shape": [["extent", 0, 0]], "strides": [1]},
             {"dtype": "float32", "shape": [], "strides": []}],
  "inputs": [["x", 0]], "weights": [], "outputs": [3], "checks": [],
  "nodes": [{"name": "mul", "op": "aten::mul.Tensor", "pure": true, "operands": [0, 1],
             "arguments": {"other": {"tensor": 1}, "self": {"tensor": 0}}, "results": [[0, 2]]},
            {"name": "sum", "op": "aten::sum", "pure": true, "operands": [2],
             "arguments": {"self": {"tensor": 0}}, "results": [[0, 3]]}]})";

class CompiledOnGpu : public OnRecordingDriver, public Framework {
 protected:
  void SetUp() override {
    if (!has_nvrtc()) GTEST_SKIP() << "no NVRTC";
    setenv("OPBRIDGE_CACHE_DIR", cache.c_str(), 1);
    // Notes x[0], c, then the sizes and the last two parameters, and writes the phase.
    driver.kernels["fused_"] = [this](void** arguments) {
      const auto tensor = [&](int at) { return *static_cast<float**>(arguments[at]); };
      const auto number = [&](int at) { return *static_cast<std::int64_t*>(arguments[at]); };
      seen.push_back(concat(*tensor(0), " ", *tensor(1), " sizes ", number(3), " ", number(4),
                            tensor(5) == nullptr ? "" : " workspace", " shares ", number(6)));
      return [y = tensor(2), phase = number(7)] { *y = static_cast<float>(phase); };
    };
  }

  void TearDown() override { fs::remove_all(cache); }

  [[nodiscard]] const Host& host() const override { return OnRecordingDriver::host; }
  [[nodiscard]] bool start_gpus() const override { return has_gpu; }
  [[nodiscard]] OpFacts facts_of(const std::string&) const override { return {}; }
  [[nodiscard]] std::shared_ptr<const BackendStep> step_for(const Call&,
                                                            const Extents&) const override {
    return nullptr;
  }
  [[nodiscard]] std::optional<OpSource> source_of(const std::string&) const override { return {}; }
  void register_ops(const OpSource&, const std::string&) const override {}
  [[nodiscard]] fs::path kit_include() const override { return {}; }
  void warn(const std::string& message) const override { ADD_FAILURE() << message; }

  [[nodiscard]] CompiledProgram compile() const {
    return {{kScaledSum, {{&input[3]}}, {sizeof(float)}}, *this};
  }

  float run(const Program& program, std::int64_t length) {
    const DLTensor x{.ndim = 1, .shape = &length};
    Buffer y;
    program.executor_for({&x, 1})->run(std::array<const void*, 1>{input.data()}, {&y, 1});
    return *static_cast<float*>(y.data);
  }

  fs::path cache = fs::temp_directory_path() / concat("opbridge-cuda-test-", getpid());
  std::vector<std::string> seen;
  bool has_gpu = true;
};

TEST_F(CompiledOnGpu, BindsToTheCurrentGpuAndSplitsALongRowIntoPhases) {
  OnRecordingDriver::host.current_device = 1;
  const CompiledProgram program = compile();
  OnRecordingDriver::host.current_device = 0;
  EXPECT_THAT(take_log(),
              ElementsAre("copy 4 on second GPU", "wait on second GPU", "wait on second GPU"));

  EXPECT_EQ(run(program, 7), 0);
  EXPECT_EQ(run(program, 1 << 20), 1);

  EXPECT_THAT(seen,
              ElementsAre("1 4 sizes 2 7 shares 1", "1 4 sizes 262144 1048576 workspace shares 64",
                          "1 4 sizes 262144 1048576 workspace shares 64"));
  EXPECT_THAT(take_log(),
              ElementsAre(StartsWith("load \x7f"
                                     "ELF"),
                          EndsWith("on second GPU: 1x1x1 blocks of 2x64x1, 0 shared bytes"),
                          EndsWith("1x64x1 blocks of 512x1x1, 0 shared bytes"),
                          EndsWith("1x1x1 blocks of 512x1x1, 0 shared bytes")));
  EXPECT_EQ(OnRecordingDriver::host.current_device, 0);
}

TEST_F(CompiledOnGpu, TakesCodeFromTheCacheOrABundleAndMendsADamagedEntry) {
  const auto saved = [&] {
    const CompiledProgram program = compile();
    BundleWriter writer(program.kind());
    program.write(writer);
    return writer.bytes();
  };
  const std::string bytes = saved();
  const fs::path entry = fs::directory_iterator(cache / "images")->path();
  // A file that is written anew is no longer the one that the link names.
  fs::create_hard_link(entry, cache / "link");
  EXPECT_EQ(saved(), bytes);
  EXPECT_TRUE(fs::equivalent(entry, cache / "link"));
  fs::resize_file(entry, 100);
  EXPECT_EQ(saved(), bytes);

  fs::remove_all(cache);
  const Bundle bundle(Source(bytes, "net.opb"));
  run(CompiledProgram(bundle, *this), 4);
  EXPECT_THAT(seen, ElementsAre(StartsWith("1 4 ")));
  EXPECT_FALSE(fs::exists(cache));

  has_gpu = false;
  EXPECT_EQ(refusal([&] { return CompiledProgram(bundle, *this); }),
            "net.opb: it was built for CUDA, but PyTorch sees no GPU.");
}

TEST_F(CompiledOnGpu, CompilesAgainIfTheDriverRefusesABundlesCode) {
  const CompiledProgram program = compile();
  BundleWriter writer(program.kind());
  program.write(writer);
  const std::string bytes = writer.bytes();
  const Bundle bundle(Source(bytes, "net.opb"));
  fs::remove_all(cache);

  OnRecordingDriver::host.current_device = 2;  // No other test has loaded the code there.
  driver.next_failure = "load";
  run(CompiledProgram(bundle, *this), 4);

  EXPECT_THAT(seen, ElementsAre(StartsWith("1 4 ")));
  EXPECT_TRUE(fs::exists(cache / "images"));
}

}  // namespace
}  // namespace opbridge::testing
