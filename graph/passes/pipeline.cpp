#include "graph/passes/pipeline.h"

#include <algorithm>
#include <array>
#include <utility>

#include "graph/format/text.h"
#include "graph/passes/common_subexpressions.h"
#include "graph/passes/dead_code.h"
#include "graph/passes/fold_constants.h"
#include "graph/passes/fuse.h"
#include "graph/passes/isolate_outputs.h"
#include "kernels/base/error.h"

namespace opbridge {
namespace {

constexpr std::array kOptionalPasses{"dead_code", "fold_constants", "common_subexpressions",
                                     "partition", "fuse",           "plan_memory"};

template <class Pass>
void run(Graph& graph, std::string_view name, const PassWatcher& watch, const Pass& pass) {
  if (graph.skipped.contains(name)) return;
  graph = pass(std::move(graph));
  if (watch) watch(name, graph);
}

}  // namespace

Graph simplify(Graph graph, const Framework& framework, const PassWatcher& watch) {
  for (const std::string& name : graph.skipped) {
    if (std::ranges::find(kOptionalPasses, name) != kOptionalPasses.end()) continue;
    refuse(graph.name, ": there is no pass ", in_quotes(name),
           " to skip. The passes are: ", join(kOptionalPasses), ".");
  }
  if (watch) watch("import", graph);
  run(graph, "common_subexpressions", watch, merge_common_subexpressions);
  run(graph, "fold_constants", watch,
      [&](Graph given) { return fold_constants(std::move(given), framework); });
  run(graph, "dead_code", watch, remove_dead_code);
  run(graph, "isolate_outputs", watch, isolate_outputs);
  return graph;
}

Graph fuse_kernels(Graph graph, const PassWatcher& watch) {
  run(graph, "fuse", watch, [](Graph given) {
    const std::vector<Group> groups = partition(given, !given.skipped.contains("partition"));
    return fuse(std::move(given), groups);
  });
  return graph;
}

}  // namespace opbridge
