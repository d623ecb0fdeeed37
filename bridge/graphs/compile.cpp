#include "bridge/graphs/compile.h"

#include <ATen/EmptyTensor.h>

#include <utility>

#include "bridge/steps/torch_framework.h"
#include "graph/compiler/compiled_program.h"
#include "graph/ir/print.h"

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

}  // namespace opbridge
