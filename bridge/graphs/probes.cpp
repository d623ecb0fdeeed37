#include "bridge/graphs/probes.h"

#include <utility>

#include "bridge/steps/torch_framework.h"
#include "graph/codegen/cuda/cuda_target.h"
#include "graph/codegen/cuda/nvrtc.h"
#include "graph/ir/op_table.h"
#include "graph/ir/read.h"
#include "graph/passes/pipeline.h"

namespace opbridge {

std::string list_cuda_kernels(const std::string& json, const Extents& extents) {
  Graph graph = read_graph(json, {}, {}, "the graph");
  graph.skipped.insert("fold_constants");
  graph = simplify(std::move(graph), torch_framework(), {});
  return list_cuda_steps(fuse_kernels(std::move(graph), cuda_fusion_policy(), {}), extents);
}

std::size_t cuda_image_size(const std::string& source, int capability) {
  return compile_cuda({&source, 1}, capability).front().size();
}

std::vector<std::string> table_ops() {
  std::vector<std::string> names;
  for (const OpDef& row : op_table()) {
    for (const std::string_view name : words(row.aten)) names.push_back(concat("aten::", name));
  }
  return names;
}

}  // namespace opbridge
