#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "graph/ir/read.h"
#include "graph/passes/pipeline.h"
#include "graph/passes/plan_memory.h"
#include "tests/support/refusal.h"

namespace opbridge {
namespace {

using ::testing::HasSubstr;
using testing::refusal;

/// x - amax(x, 0), summed along axis 1, for x of shape [n, 16].
constexpr std::string_view kGraph = R"({
  "version": 1, "name": "test", "default_float": "float32", "skipped": [], "checks": [],
  "values": [
    {"dtype": "float32", "shape": [["extent", 0, 0], 16], "strides": [16, 1]},
    {"dtype": "float32", "shape": [16], "strides": [1]},
    {"dtype": "float32", "shape": [["extent", 0, 0], 16], "strides": [16, 1]},
    {"dtype": "float32", "shape": [["extent", 0, 0]], "strides": [1]}],
  "inputs": [["x", 0]], "weights": [], "outputs": [3],
  "nodes": [
    {"name": "a", "op": "aten::amax", "pure": true, "operands": [0], "results": [[0, 1]],
     "arguments": {"self": {"tensor": 0}, "dim": [0]}},
    {"name": "b", "op": "aten::sub.Tensor", "pure": true, "operands": [0, 1], "results": [[0, 2]],
     "arguments": {"self": {"tensor": 0}, "other": {"tensor": 1}, "alpha": 1}},
    {"name": "c", "op": "aten::sum.dim_IntList", "pure": true, "operands": [2], "results": [[0, 3]],
     "arguments": {"self": {"tensor": 0}, "dim": [-1]}}]})";

Graph read_with(std::string_view old_text = "", std::string_view new_text = "") {
  std::string text(kGraph);
  return read_graph(text.replace(text.find(old_text), old_text.size(), new_text), {}, {},
                    "net.opb");
}

TEST(ReadGraph, GivesAGraphThatFusesAndPlans) {
  const Graph graph = fuse_kernels(read_with(), {}, {});

  ASSERT_EQ(graph.nodes.size(), 2U);
  EXPECT_EQ(graph.nodes[0].name, "fused_amax_sub");
  EXPECT_EQ(plan_memory(graph, {{10, 16}}).arena_bytes, sizeof(float) * 10 * 16);
}

TEST(ReadGraph, ACallWhoseTracedTypeDisagreesIsNotMatched) {
  const Graph graph = read_with(R"("dim": [-1])", R"("dim": [0])");

  EXPECT_EQ(graph.nodes[2].match(), nullptr);
  EXPECT_THAT(std::get<Call>(graph.nodes[2].work).reason, HasSubstr("shape"));
}

TEST(ReadGraph, RefusesWhatIsInconsistent) {
  const std::vector<std::array<std::string, 3>> faults{
      {R"("version": 1)", R"("version": 5)", "Upgrade opbridge"},
      {R"("operands": [0, 1])", R"("operands": [0, 3])", "used before it is made"},
      {"[[0, 2]]", "[[0, 1]]", "defined twice"},
      {R"({"tensor": 1})", R"({"tensor": 2})", "names no operand"},
      {R"("strides": [1]})", R"("strides": [1], "constant": 0})", "constant 0 is missing"},
      {"[0]}}", std::string(100'000, '['), "nests more than"},
      {R"("outputs": [3])", R"("outputs": [9])", "net.opb"},
  };
  for (const auto& fault : faults) {
    EXPECT_THAT(refusal([&] { return read_with(fault[0], fault[1]); }), HasSubstr(fault[2]));
  }
}

}  // namespace
}  // namespace opbridge
