#include "bridge/graphs/compile.h"

#include <ATen/EmptyTensor.h>

#include <utility>

#include "bridge/backends/torch_framework.h"
#include "graph/codegen/nvrtc.h"
#include "graph/executor/compiled_program.h"
#include "graph/ir/print.h"
#include "graph/ir/read.h"

namespace opbridge {

std::shared_ptr<GraphHandle> compile_graph(std::string json,
                                           const std::vector<at::Tensor>& constants,
                                           const GraphDump& dump) {
  CompiledProgram::Imported imported{std::move(json)};
  for (const at::Tensor& tensor : constants) {
    imported.constants.push_back({tensor.const_data_ptr(), std::make_shared<at::Tensor>(tensor)});
    imported.constant_bytes.push_back(
        at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize()));
  }
  PassWatcher watch;
  if (dump)
    watch = [&](std::string_view pass, const Graph& graph) {
      dump(std::string(pass), concat(graph));
    };
  return GraphHandle::create(
      std::make_shared<const CompiledProgram>(std::move(imported), torch_framework(), watch));
}

std::string list_cuda_kernels(const std::string& json, const Extents& extents) {
  Graph graph = read_graph(json, {}, {}, "the graph");
  graph.skipped.insert("fold_constants");
  return CudaKernelSet::list(fuse_kernels(simplify(std::move(graph), torch_framework(), {}), {}),
                             extents);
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
