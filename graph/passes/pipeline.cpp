#include "graph/passes/pipeline.h"

#include <algorithm>
#include <array>
#include <utility>

#include "graph/offload/backend.h"
#include "graph/passes/common_subexpressions.h"
#include "graph/passes/dead_code.h"
#include "graph/passes/find_updates.h"
#include "graph/passes/fold_constants.h"
#include "graph/passes/fold_scales.h"
#include "graph/passes/fuse.h"
#include "graph/passes/fuse_casts.h"
#include "graph/passes/group_heads.h"
#include "graph/passes/isolate_outputs.h"
#include "graph/passes/join_steps.h"
#include "graph/passes/keep_gaps.h"
#include "graph/passes/lower.h"
#include "graph/passes/merge_siblings.h"
#include "graph/passes/offload.h"
#include "graph/passes/place_writes.h"
#include "graph/passes/propagate_layouts.h"
#include "graph/passes/split_column_sums.h"
#include "graph/passes/widen_products.h"
#include "kernels/base/error.h"
#include "kernels/base/text.h"

namespace opbridge {
namespace {

constexpr std::array kOptionalPasses{"common_subexpressions",
                                     "fold_constants",
                                     "group_heads",
                                     "dead_code",
                                     "keep_gaps",
                                     "fold_scales",
                                     "merge_siblings",
                                     "offload",
                                     "join_steps",
                                     "fuse_casts",
                                     "inline",
                                     "split_column_sums",
                                     "partition",
                                     "fuse",
                                     "plan_memory"};

template <class Pass>
void run(Graph& graph, std::string_view name, const PassWatcher& watch, const Pass& pass) {
  if (graph.skipped.contains(name)) return;
  graph = pass(std::move(graph));
  if (watch) watch(name, graph);
}

void check_skipped(const Graph& graph) {
  std::vector<std::string_view> known(kOptionalPasses.begin(), kOptionalPasses.end());
  for (const Backend& backend : backends()) known.push_back(backend.name);
  for (const std::string& name : graph.skipped) {
    if (std::ranges::find(known, name) != known.end()) continue;
    refuse(graph.name, ": there is no pass ", in_quotes(name),
           " to skip. The passes and backends are: ", join(known), ".");
  }
}

}  // namespace

Graph simplify(Graph graph, const Framework& framework, const PassWatcher& watch) {
  check_skipped(graph);
  if (watch) watch("import", graph);
  run(graph, "common_subexpressions", watch, merge_common_subexpressions);
  run(graph, "fold_constants", watch,
      [&](Graph given) { return fold_constants(std::move(given), framework); });
  run(graph, "group_heads", watch, group_heads);
  run(graph, "dead_code", watch, remove_dead_code);
  run(graph, "keep_gaps", watch, keep_gaps);
  const Host& host = framework.host();
  run(graph, "fold_scales", watch,
      [&](Graph given) { return fold_scales(std::move(given), host); });
  run(graph, "merge_siblings", watch,
      [&](Graph given) { return merge_siblings(std::move(given), host); });
  run(graph, "offload", watch, [&](Graph given) { return offload(std::move(given), host); });
  run(graph, "widen_products", watch,
      [&](Graph given) { return widen_products(std::move(given), host); });
  run(graph, "propagate_layouts", watch, propagate_layouts);
  run(graph, "join_steps", watch, join_steps);
  run(graph, "fuse_casts", watch, fuse_casts);
  run(graph, "find_updates", watch,
      [&](Graph given) { return find_updates(std::move(given), framework); });
  run(graph, "isolate_outputs", watch, isolate_outputs);
  return graph;
}

Graph fuse_kernels(Graph graph, const FusionPolicy& policy, const PassWatcher& watch) {
  if (graph.skipped.contains("fuse")) return leave_unfused(std::move(graph), watch);
  run(graph, "lower", watch, [](Graph given) {
    const bool inlines = !given.skipped.contains("inline");
    return lower(std::move(given), inlines);
  });
  run(graph, "split_column_sums", watch,
      [&](Graph given) { return split_column_sums(std::move(given), policy); });
  run(graph, "fuse", watch, [&](Graph given) {
    const std::vector<Group> groups =
        partition(given, policy, !given.skipped.contains("partition"));
    return fuse(std::move(given), groups);
  });
  run(graph, "place_writes", watch,
      [](Graph given) { return place_writes(std::move(given), true); });
  return graph;
}

Graph leave_unfused(Graph graph, const PassWatcher& watch) {
  run(graph, "place_writes", watch,
      [](Graph given) { return place_writes(std::move(given), false); });
  return graph;
}

}  // namespace opbridge
