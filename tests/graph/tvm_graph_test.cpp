#include "graph/tvm/tvm_graph.h"

#include <gmock/gmock.h>

#include "graph/tvm/tvm_type.h"
#include "tests/support/refusal.h"
#include "tests/support/tvm_files.h"

namespace opbridge {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using testing::refusal;
using testing::replaced;
using ::testing::StartsWith;

const std::string kTvmGraph = R"({"nodes": [
  {"op": "null", "name": "x", "inputs": []},
  {"op": "tvm_op", "name": "f", "inputs": [[0, 0, 0]],
   "attrs": {"func_name": "split", "num_inputs": "1", "num_outputs": "2", "flatten_data": "0"}},
  {"op": "tvm_op", "name": "g", "inputs": [[1, 1, 0]], "attrs": {"func_name": "test"}}],
 "arg_nodes": [0], "heads": [[2, 0, 0], [1, 0, 0]], "node_row_ptr": [0, 1, 3, 4],
 "attrs": {"shape": ["list_shape", [[2, 3], [3], [], [50]]],
  "dltype": ["list_str", ["float32", "int8", "float32", "uint1"]],
  "storage_id": ["list_int", [0, 1, 2, 0]]}})";

std::string summary(const std::string& text) {
  const TvmGraph graph = parse_tvm_graph(text, "g.json");
  std::vector<std::string> parts;
  for (const TvmGraph::Node& node : graph.nodes) {
    parts.push_back(concat(node.name, "=", node.function, "(", join(node.inputs), ")"));
  }
  for (const TvmGraph::Entry& entry : graph.entries) {
    parts.push_back(concat(tvm_dtype_name(entry.dtype), "[", join(entry.shape), "]"));
  }
  return concat(join(parts, " "), " -> ", join(graph.heads));
}

TEST(TvmGraph, NumbersEntriesAndSizesPools) {
  EXPECT_EQ(summary(kTvmGraph),
            "x=() f=split(0) g=test(2) float32[2, 3] int8[3] float32[] bool[50] -> 3, 1");
  EXPECT_THAT(parse_tvm_graph(kTvmGraph, "").pool_bytes, ElementsAre(50, 3, 4));
}

TEST(TvmGraph, ReadsEverySpellingAlike) {
  const std::pair<const char*, const char*> spellings[] = {
      {R"("attrs": {"func_name": "split")", R"("attr": {"func_name": "split")"},
      {R"("node_row_ptr": [0, 1, 3, 4],)", ""},
      {"[[1, 1, 0]]", "[[1, 1]]"},
      {R"("num_outputs": "2")", R"("num_outputs": 2)"},
      {R"("name": "x", "inputs": [])", R"("name": "\u0078", "control_deps": [])"},
      {R"("arg_nodes")", R"("metadata": {"nodes": [1.5, null, {"op": true}]}, "arg_nodes")"},
      {R"("storage_id")", R"("dtype": ["list_int", [0]], "n": ["size_t", 3], "storage_id")"},
      {R"("storage_id")", R"("device_index": ["list_int", [1, 1, 1, 1]], "storage_id")"},
      {R"("list_str", ["float32", "int8")", R"("list_dltype", [[2, 32, 1], [0, 8, 1])"},
      {"uint1", "bool"},
      {"[0, 1, 2, 0]", "[-1, 9000000000, 2, 0]"},
      {R"({"nodes")", "\xef\xbb\xbf\r\n\t{\r\n\"nodes\""},
  };
  for (const auto& [from, to] : spellings) {
    EXPECT_EQ(summary(replaced(kTvmGraph, from, to)), summary(kTvmGraph)) << to;
  }
}

TEST(TvmGraph, SaysWhereAGraphIsWrong) {
  const std::string deep = std::string(100'000, '[');
  const std::array<std::string, 3> faults[] = {
      {"[[0, 0, 0]]", "[[2, 0, 0]]", "nodes[1] ('f') reads nodes[2] ('g'), which has not run"},
      {"[[1, 1, 0]]", "[[2, 0, 0]]", "nodes[2] ('g') reads nodes[2] ('g')"},
      {"[[1, 1, 0]]", "[[1, 2, 0]]", "refers to output 2 of nodes[1] ('f'), which has 2"},
      {"[[1, 1, 0]]", "[[1]]", "nodes[2].inputs[0] should be [node, output]"},
      {"[[2, 0, 0]", "[[-1, 0, 0]", "heads[0] refers to node -1"},
      {"[[2, 0, 0], [1, 0, 0]]", "[]", "heads is empty"},
      {R"("heads")", R"("tails")", "the graph has no \"heads\""},
      {R"("arg_nodes": [0])", R"("arg_nodes": [])", "nodes[0] ('x') is not in arg_nodes"},
      {R"("arg_nodes": [0])", R"("arg_nodes": [0, 0])", "a second argument named 'x'"},
      {R"("arg_nodes": [0])", R"("arg_nodes": [1])", "arg_nodes[0] is nodes[1] ('f'), a kernel"},
      {R"("arg_nodes")", R"("heads": [], "arg_nodes")", "heads is given twice"},
      {R"("num_inputs": "1")", R"("num_inputs": "2")", "has num_inputs 2 but lists 1"},
      {R"("2")", R"("two")", "nodes[1].attrs.num_outputs is 'two', not a whole number"},
      {R"("2")", R"("4294967298")", "has num_outputs 4294967298"},
      {R"("tvm_op")", R"("conv2d")", "nodes[1] ('f') has op 'conv2d'"},
      {R"("func_name": "test")", "", "nodes[2] ('g') has no func_name"},
      {"[0, 1, 3, 4]", "[0, 1, 2, 4]", "node_row_ptr[2] disagrees"},
      {"[0, 1, 2, 0]", "[0, 1, 2]", "attrs.storage_id has 3 items, but the nodes have 4"},
      {"[0, 1, 2, 0]", "[0, -1, 2, 0]", "gives an output of nodes[1] ('f') the id -1"},
      {"[50]", "[-1]", "attrs.shape[1][3], an output of nodes[2] ('g'), is [-1]"},
      {"[50]", "[4294967296, 4294967296]", "past the limit"},
      {"[50]", "[0, 4294967296, 4294967296]", "past the limit"},
      {"[50]", "[18446744073709551615]", "attrs.shape[1][3][0] should be a whole number"},
      {"[50]", "[1.5]", "attrs.shape[1][3][0] should be a whole number"},
      {"[3], []", "[4398046511104], []", "its pools take"},
      {"int8", "int8ish", "attrs.dltype[1][1] is 'int8ish'"},
      {R"("arg_nodes")", R"("metadata": )" + deep, "is nested past the limit of 32 levels"},
      {R"("g")", '"' + std::string(70'000, 'g') + '"', "nodes[2].name is longer than the limit"},
      {"]}}", "]}} {}", "it is not valid JSON: parse error at line 9"},
  };
  for (const auto& [from, to, message] : faults) {
    const std::string text = replaced(kTvmGraph, from, to);
    EXPECT_THAT(refusal([&] { return summary(text); }),
                ::testing::AllOf(StartsWith("g.json: "), HasSubstr(message)));
  }
}

TEST(TvmGraph, RefusesEveryTruncation) {
  for (std::size_t size = 0; size < kTvmGraph.size(); ++size) {
    EXPECT_THAT(refusal([&] { return summary(kTvmGraph.substr(0, size)); }),
                StartsWith("g.json: "));
  }
}

TEST(TvmDtype, ParsesAndNames) {
  const std::pair<const char*, const char*> names[] = {
      {"float", "float32"},
      {"uint1", "bool"},
      {"bfloat16", "bfloat16"},
      {"e4m3_float8", "float8_e4m3fn"},
      {"e5m2_float8", "float8_e5m2"},
      {"handle", "handle64"},
      {"int4", "int4"},
      {"int8x4", "int8x4"},
      {"float32xvscalex4", "float32xvscalex4"},
      {"custom[posit]16", "custom[129]16"},
  };
  for (const auto& [text, name] : names) {
    EXPECT_EQ(tvm_dtype_name(parse_tvm_dtype(text).value()), name);
  }
  for (const char* text : {"", "int0", "int256", "int8x", "int8x0", "custom[", " float32"}) {
    EXPECT_FALSE(parse_tvm_dtype(text)) << text;
  }
}

}  // namespace
}  // namespace opbridge
