#include "graph/passes/offload.h"

#include <algorithm>
#include <tuple>
#include <unordered_map>

#include "graph/ir/edit.h"
#include "graph/ir/views.h"
#include "graph/offload/backend.h"
#include "graph/offload/match/chain.h"
#include "kernels/base/error.h"

namespace opbridge {
namespace {

/// Equal for composites that one loaded step can serve, so a layer that repeats is packed once.
struct StepKey {
  StepKey(const Composite& composite, const Backend& backend)
      : region(region_json(composite, backend.name, "")) {
    for (const auto& [role, value] : composite.operands) {
      ViewKey& key = operands.emplace_back(value);
      if (!value.constant) std::tie(key.base, key.offset) = std::pair(ValueId{}, Size());
    }
  }

  struct Hash {
    std::size_t operator()(const StepKey& key) const {
      std::size_t sum = std::hash<std::string>()(key.region);
      for (const ViewKey& operand : key.operands) sum = sum * 31 + ViewKey::Hash()(operand);
      return sum;
    }
  };

  bool operator==(const StepKey&) const = default;

  std::string region;
  std::vector<ViewKey> operands;
};

bool is_factor(Role role) {
  using enum Role;
  return role == kData || role == kWeight || role == kQuery || role == kKey || role == kValue;
}

class Offloader {
 public:
  Offloader(Graph& graph, const Host& host)
      : graph_(graph), host_(host), uses_(graph), taken_(graph.nodes.size()) {
    for (const Backend& backend : backends()) {
      if (graph.skipped.contains(backend.name)) continue;
      for (const Pattern& pattern : backend.patterns) offers_.push_back({&backend, &pattern});
    }
  }

  void run() {
    for (std::size_t at = 0; at < graph_.nodes.size(); ++at) {
      // An op that has a formula is better off fused with its neighbours.
      if (!taken_[at] && graph_.nodes[at].match() == nullptr) offer(at);
    }
    for (auto& [at, node] : made_) {
      graph_.nodes[at] = std::move(node);
      taken_[at] = false;
    }
    remove_nodes(graph_, taken_);
    rebase(graph_, rebased_);
  }

 private:
  struct Offer {
    const Backend* backend;
    const Pattern* pattern;
  };

  void offer(std::size_t root) {
    for (std::vector<Chain> chains = chains_from(graph_, uses_, root); !chains.empty();
         chains.pop_back()) {
      const Chain& chain = chains.back();
      if (std::ranges::any_of(chain.nodes, [&](std::size_t at) { return taken_[at]; })) continue;
      for (const Offer& candidate : offers_) {
        if (!candidate.pattern->accepts(chain.composite)) continue;
        take(chain, candidate);
        return;
      }
    }
  }

  /// The new node stands where the last of the old ones did, by when every operand exists.
  void take(const Chain& chain, const Offer& offer) {
    const Composite& composite = chain.composite;
    const Backend& backend = *offer.backend;
    std::shared_ptr<const BackendStep>& step = steps_[StepKey(composite, backend)];
    if (!step) step = offer.pattern->load(composite, host_);
    Offloaded work{
        .name = concat(backend.name, ".", composite.name()),
        .json = region_json(composite, backend.name, concat(backend.name, "_", made_.size())),
        .step = step,
        .backend = &backend,
        .returns_results = backend.returns_results,
        .gives_channels_last = offer.pattern->layout != Pattern::Layout::kAsGiven,
        .can_round_result = backend.follows_dtypes && composite.precision != DType::kFloat32};
    Node node{work.name};
    for (const auto& [role, value] : composite.operands) {
      if (value.constant) {
        work.constant_bytes += spanned_bytes(value, {});
        if (++packed_reads_[value.base] == uses_.count(value.base))
          graph_.values[value.base].constant.reset();
        continue;
      }
      node.operands.push_back(add_view(graph_, value));
      work.takes_channels_last.push_back(
          work.gives_channels_last &&
          ((role == Role::kData && offer.pattern->layout == Pattern::Layout::kChannelsLast) ||
           role == Role::kResidual));
      work.rounds.push_back(backend.follows_dtypes && composite.precision == DType::kBFloat16 &&
                            is_factor(role));
    }
    for (const Value& result : composite.results) {
      node.results.push_back(graph_.add(result.dtype, result.shape, result.strides));
      rebased_.push_back({result.base, node.results.back()});
    }
    node.work = std::move(work);
    node.modules = graph_.nodes[chain.nodes.front()].modules;
    for (const std::size_t at : chain.nodes) taken_[at] = true;
    made_.emplace_back(chain.nodes.back(), std::move(node));
  }

  Graph& graph_;
  const Host& host_;
  Uses uses_;
  std::vector<Offer> offers_;
  std::unordered_map<StepKey, std::shared_ptr<const BackendStep>, StepKey::Hash> steps_;
  /// A constant is released as soon as it is packed for its last reader, to keep the peak low.
  std::unordered_map<ValueId, std::size_t> packed_reads_;
  /// The graph's nodes and bases stay as `uses_` knows them until the end.
  std::vector<bool> taken_;
  std::vector<std::pair<std::size_t, Node>> made_;
  std::vector<Rebase> rebased_;
};

}  // namespace

Graph offload(Graph graph, const Host& host) {
  Offloader(graph, host).run();
  return graph;
}

}  // namespace opbridge
