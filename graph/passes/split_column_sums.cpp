#include "graph/passes/split_column_sums.h"

#include <algorithm>
#include <utility>

#include "graph/ir/views.h"
#include "graph/passes/partition.h"

namespace opbridge {
namespace {

/// With fewer rows, or shorter ones, the second kernel costs more than a second read.
constexpr double kFewestRows = 16;
constexpr double kShortestRow = 32;

class ColumnSplitter {
 public:
  ColumnSplitter(Graph& graph, const FusionPolicy& policy) : graph_(graph), policy_(policy) {}

  /// The positions of the column sums whose domain another node reduces along its rows.
  [[nodiscard]] std::vector<std::size_t> candidates() const {
    std::vector<Sweep> sweeps;
    std::vector<std::size_t> found;
    for (std::size_t at = 0; at < graph_.nodes.size(); ++at) {
      const auto* fused = std::get_if<Fused>(&graph_.nodes[at].work);
      if (fused == nullptr || !fused->has_rows()) continue;
      const Sweep sweep{fused->domain, fused->reduced};
      if (std::ranges::count(sweeps, sweep) == 0) sweeps.push_back(sweep);
      if (can_split(*fused)) found.push_back(at);
    }
    std::erase_if(found, [&](std::size_t at) {
      const auto& fused = std::get<Fused>(graph_.nodes[at].work);
      return std::ranges::count(sweeps, Sweep{fused.domain, kept_axes(fused)}) == 0;
    });
    return found;
  }

  /// The positions are in order. Each partial sum goes in just before its total.
  void split(const std::vector<std::size_t>& positions) {
    std::size_t at = 0;
    for (Node& node : std::exchange(graph_.nodes, {})) {
      if (std::ranges::binary_search(positions, at++)) split(node);
      graph_.nodes.push_back(std::move(node));
    }
  }

 private:
  using Kind = Fused::Term::Kind;
  /// A domain, and its reduced axes.
  using Sweep = std::pair<Sizes, std::vector<bool>>;

  static std::vector<bool> kept_axes(const Fused& fused) {
    std::vector<bool> kept;
    for (const Size& extent : fused.domain)
      kept.push_back(extent != 1 && !fused.reduced[kept.size()]);
    return kept;
  }

  /// The domain as a matrix, whose columns are the axes from the first kept one on.
  struct Matrix {
    explicit Matrix(const Fused& fused)
        : kept(kept_axes(fused)),
          first(std::ranges::find(kept, true) - kept.begin()),
          rows(product(std::span(fused.domain).first(first))),
          length(product(std::span(fused.domain).subspan(first))) {}

    std::vector<bool> kept;
    std::size_t first;
    Size rows;
    Size length;
  };

  [[nodiscard]] bool can_split(const Fused& fused) const {
    const Matrix matrix(fused);
    const auto sum = std::ranges::find(fused.terms, Kind::kReduce, &Fused::Term::kind);
    const auto is_row_major = [](const Fused::Term& term) {
      return term.kind != Kind::kLoad || term.accesses[0].index.strides.back().typical() <= 1;
    };
    const bool sums_columns =
        matrix.kept.back() && std::ranges::all_of(fused.terms, is_row_major) &&
        std::count(fused.reduced.begin() + matrix.first, fused.reduced.end(), true) == 0;
    return sum->reduction == Reduction::kSum && sum->dtype == DType::kFloat32 && sums_columns &&
           matrix.rows.typical() >= kFewestRows && matrix.length.typical() >= kShortestRow &&
           policy_.rows_per_block(matrix.rows, matrix.length) != 0;
  }

  void split(Node& node) {
    const auto& fused = std::get<Fused>(node.work);
    const auto sum = std::ranges::find(fused.terms, Kind::kReduce, &Fused::Term::kind);
    const auto [kept, first, rows, length] = Matrix(fused);
    const Size rows_per_block = policy_.rows_per_block(rows, length);
    Sizes shape = fused.domain;
    std::fill_n(shape.begin(), first, 1);
    shape[0] = pieces_of(rows, rows_per_block);
    const ValueId partial = graph_.add(DType::kFloat32, shape, contiguous_strides(shape));

    Fused blocks{fused.domain, kept, {fused.terms.begin(), sum}, {}, rows_per_block, {}, fused.ops};
    blocks.stores = {{sum->inputs[0], {node.operands.size(), within(partial, first)}, length}};
    graph_.nodes.push_back({node.name, node.operands, {partial}, std::move(blocks), node.modules});
    node = total_of(node, partial);
  }

  /// The address of a point, counting only the axes from `first` on.
  [[nodiscard]] Index within(ValueId partial, std::size_t first) const {
    Point point(graph_.values[partial].shape.size());
    for (std::size_t axis = first; axis < point.size(); ++axis) point[axis] = Index::along(axis);
    Index address = address_of(graph_.values[partial], point);
    address.strides.resize(point.size());
    return address;
  }

  /// The node's sum and what follows it, over the partial sums.
  [[nodiscard]] Node total_of(const Node& node, ValueId partial) const {
    const auto& whole = std::get<Fused>(node.work);
    Fused total{graph_.values[partial].shape, std::vector<bool>(whole.domain.size())};
    total.reduced[0] = total.domain[0] != 1;
    total.ops = {whole.ops.back()};
    const TermId load = total.add({.accesses = {{0, within(partial, 0)}}});
    const std::function<TermId(TermId)> copy = [&](TermId at) {
      Fused::Term term = whole.terms[at];
      if (term.kind == Kind::kReduce && !total.reduced[0]) return load;
      for (TermId& input : term.inputs) input = term.kind == Kind::kReduce ? load : copy(input);
      return total.add(std::move(term));
    };
    total.stores = {{copy(whole.stores[0].term), {1, whole.stores[0].access.index}}};
    return {node.name, {partial}, node.results, std::move(total), node.modules};
  }

  Graph& graph_;
  const FusionPolicy& policy_;
};

/// By node: whether its kernel would have a reduction of rows.
std::vector<bool> nodes_beside_reductions(const Graph& graph, const FusionPolicy& policy) {
  const auto reduces = [&](const Group::Member& member) {
    const auto* fused = std::get_if<Fused>(&graph.nodes[member.node].work);
    return fused != nullptr && fused->has(Fused::Term::Kind::kReduce);
  };
  std::vector<bool> found(graph.nodes.size());
  for (const Group& group : partition(graph, policy, true)) {
    const bool has_reduction = std::ranges::any_of(group.members, reduces);
    for (const Group::Member& member : group.members) found[member.node] = has_reduction;
  }
  return found;
}

}  // namespace

Graph split_column_sums(Graph graph, const FusionPolicy& policy) {
  ColumnSplitter splitter(graph, policy);
  const std::vector<std::size_t> candidates = splitter.candidates();
  if (candidates.empty()) return graph;

  Graph trial = graph;
  ColumnSplitter(trial, policy).split(candidates);
  const std::vector<bool> shares_rows = nodes_beside_reductions(trial, policy);
  std::vector<std::size_t> chosen;
  for (std::size_t number = 0; number < candidates.size(); ++number) {
    if (shares_rows[candidates[number] + number]) chosen.push_back(candidates[number]);
  }
  splitter.split(chosen);
  return graph;
}

}  // namespace opbridge
