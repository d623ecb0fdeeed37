#include "graph/passes/merge_siblings.h"

#include <algorithm>
#include <map>
#include <unordered_map>

#include "graph/ir/edit.h"
#include "graph/ir/narrow.h"
#include "graph/ir/views.h"
#include "graph/offload/match/chain.h"
#include "graph/offload/match/roots.h"

namespace opbridge {
namespace {

struct Sibling {
  std::size_t node;
  Composite layer;
};

bool has_one_row(const Value& result) { return result.shape.size() == 2 && result.shape[0] == 1; }

/// The strides that a view of `result` needs once its rows are `width` apart.
std::optional<Sizes> in_wider(const Value& view, const Value& result, const Size& width) {
  const bool stays = has_one_row(result) && view.dtype == result.dtype && result.strides[1] == 1;
  return stays ? view.strides : restride(view, result, {width, 1});
}

class SiblingMerger {
 public:
  SiblingMerger(Graph& graph, const Host& host)
      : graph_(graph), host_(host), uses_(graph), merged_(graph.nodes.size()) {}

  void run() {
    std::unordered_map<ViewKey, std::map<DType, std::vector<Sibling>>, ViewKey::Hash> families;
    for (std::size_t at = 0; at < graph_.nodes.size(); ++at) {
      if (graph_.nodes[at].match() != nullptr) continue;
      std::vector<Chain> chains = chains_from(graph_, uses_, at);
      // An epilogue is worth more than the merge, but for one row, where the steps' starts count.
      if (chains.empty() || (chains.size() > 1 && !has_one_row(chains[0].composite.results[0])) ||
          !can_merge(chains[0].composite)) {
        continue;
      }
      const ViewKey key(*chains[0].composite.find(Role::kData));
      const DType precision = chains[0].composite.precision;
      families[key][precision].push_back({at, std::move(chains[0].composite)});
    }
    for (auto& [key, by_precision] : families) {
      for (auto& [precision, family] : by_precision) {
        if (family.size() > 1) merge(std::exchange(family, {}), precision);
      }
    }
    remove_nodes(graph_, merged_);
  }

 private:
  /// Calls `visit` with each operand that is a view of `base`.
  template <class Visit>
  void for_each_read(ValueId base, const Visit& visit) {
    for (const std::size_t reader : uses_.readers(base)) {
      for (ValueId& id : graph_.nodes[reader].operands) {
        if (graph_.values[id].base == base) visit(graph_.nodes[reader], id);
      }
    }
  }

  bool can_merge(const Composite& layer) {
    const Value& result = layer.results[0];
    if (!layer.is<Dense>() || !has_own_weights(layer, uses_) || uses_.is_output(result.base)) {
      return false;
    }
    bool can = true;
    for_each_read(result.base, [&](const Node& reader, ValueId id) {
      const std::optional<Composite> root = find_root(graph_, uses_, reader);
      const bool takes_any_strides =
          reader.match() != nullptr || (root && (root->is<Attention>() || root->is<BatchMatmul>()));
      can = can && takes_any_strides && in_wider(graph_.values[id], result, result.shape[1] + 1);
    });
    return can;
  }

  void merge(const std::vector<Sibling>& family, DType precision) {
    const Value& data = *family[0].layer.find(Role::kData);
    Size width;
    for (const Sibling& sibling : family) width = width + sibling.layer.results[0].shape[1];
    const std::int64_t depth = *family[0].layer.find(Role::kWeight)->shape[1].constant();
    const NewConstant weight = add_constant(graph_, host_, precision, {width, depth});
    const NewFloats scales = add_floats(graph_, host_, {width});
    const NewFloats bias = add_floats(graph_, host_, {width});
    const ValueId wide = graph_.add(DType::kFloat32, {data.shape[0], width}, {width, 1});
    std::fill_n(bias.data, *width.constant(), 0.0F);
    std::fill_n(scales.data, *width.constant(), 1.0F);
    std::int64_t column = 0;
    for (const auto& [node, layer] : family) {
      copy_elements(*layer.find(Role::kWeight), weight.bytes + column * depth * size_of(precision));
      graph_.values[layer.find(Role::kWeight)->base].constant.reset();
      if (const Value* given = layer.find(Role::kBias)) copy_floats(*given, bias.data + column);
      if (const Value* given = layer.find(Role::kScale)) copy_floats(*given, scales.data + column);
      const Value& result = layer.results[0];
      for_each_read(result.base, [&](const Node& /*reader*/, ValueId& id) {
        const Value& view = graph_.values[id];
        id = add_view(graph_, {view.dtype, view.shape, *in_wider(view, result, width), wide,
                               view.offset + column});
      });
      column += *result.shape[1].constant();
      merged_[node] = node != family[0].node;
    }
    Node merged = make_dense(graph_, graph_.nodes[family[0].node].name, add_view(graph_, data),
                             weight.id, bias.id, wide);
    if (precision != DType::kFloat32) make_narrow(graph_, merged, precision, scales.id);
    for (const Sibling& sibling : family) {
      const std::vector<std::string>& modules = graph_.nodes[sibling.node].modules;
      merged.modules.insert(merged.modules.end(), modules.begin(), modules.end());
    }
    graph_.nodes[family[0].node] = std::move(merged);
  }

  Graph& graph_;
  const Host& host_;
  Uses uses_;
  std::vector<bool> merged_;
};

}  // namespace

Graph merge_siblings(Graph graph, const Host& host) {
  SiblingMerger(graph, host).run();
  return graph;
}

}  // namespace opbridge
